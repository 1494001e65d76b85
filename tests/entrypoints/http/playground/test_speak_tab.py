"""The Speak and Songs tabs in a real browser."""

import re
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import puppet
from tests.support.audio import decode
from tests.support.browser import MARKUP, PHONE, check_appearance, downloaded, fields, figure, open_tab, press, tabs
from tests.support.server import eventually

SONG_FIELDS = {"input", "instructions", "guidance_scale", "max_seconds", "seed", "response_format", "sample_rate"}


def make_take(page, text):
    page.get_by_label("Text", exact=True).fill(text)
    count = page.locator(".take").count()
    page.keyboard.press("Control+Enter")
    expect(page.locator(".take")).to_have_count(count + 1)
    return page.locator(".take").first


def samples_of(wav):
    return (decode(wav)[0] * 32768).tolist()


def test_a_take_plays_downloads_and_repeats_from_its_code(scripted_server, visit, tmp_path):
    text = f"""It's {MARKUP} and $HOME, "quoted"."""
    page = visit(scripted_server, "speak")
    assert tabs(page) == ["Speak", "Voices", "Talk", "Transcribe"]
    common = {"input", "voice", "speed", "response_format", "sample_rate", "loudness", "normalize", "pronunciations"}
    assert fields(page) == common | {"word_timestamps"}
    check_appearance(page, "speak-empty")
    page.get_by_label("Read numbers").uncheck()
    page.get_by_label("Pronunciations").fill("# Mine\n\nand = or else\nand")
    press(page, "Speak")
    expect(page.locator("#speak-pronunciations + .problem")).to_contain_text("Line 4 must have the form")
    page.get_by_label("Pronunciations").fill('and = or else\na"b = c')
    take = make_take(page, text)
    expect(take.get_by_role("status")).to_have_text("Done")
    expect(take.locator(".timed-text")).to_have_text(text)
    expect(figure(take, "First sound")).to_have_text(re.compile(r"^[\d.]+ m?s$"))
    expected = scripted_server.speak({"input": text.replace("and", "or else"), "normalize": False}).tolist()
    assert samples_of(downloaded(take, "WAV")) == expected
    press(take, "Code")
    check_appearance(page, "speak-done")
    for language, program in (("curl", ["sh", "-c"]), ("Python", [sys.executable, "-c"])):
        press(take, language)
        take.locator(".code .actions button").last.click()
        code = page.evaluate("navigator.clipboard.readText()")
        assert code.startswith("curl --fail " if language == "curl" else "from openai")
        subprocess.run([*program, code], check=True, cwd=tmp_path, capture_output=True)
        assert samples_of((tmp_path / "speech.wav").read_bytes()) == expected
        (tmp_path / "speech.wav").unlink()


def test_the_player_pauses_seeks_and_replays_also_after_a_reload(scripted_server, visit):
    page = visit(scripted_server, "speak")
    take = make_take(page, "minute")
    expect(take.get_by_role("status")).to_have_text("Done")
    position = take.get_by_role("slider")
    expect(position).not_to_have_value("0")
    page.get_by_label("Text", exact=True).fill("half a thought")
    page.reload()
    expect(page.get_by_label("Text", exact=True)).to_have_value("half a thought")
    expect(take.locator(".time")).to_have_text("0:00 / 1:00")
    position.press("ArrowRight")
    expect(take.locator(".time")).to_have_text("0:05 / 1:00")
    press(take, "Play")
    expect(position).not_to_have_value("5")
    press(take, "Pause")
    assert 5 < float(position.input_value()) < 60
    position.press("End")
    press(take, "Replay")
    expect(take.locator(".time")).to_have_text(re.compile("^0:0"))
    press(take, "Delete take 1")
    page.reload()
    expect(page.locator("#speak-empty")).to_be_visible()


def test_every_format_sounds_before_its_end_and_is_saved_as_the_server_sent_it(scripted_server, visit):
    page = visit(scripted_server, "speak")
    labels = {"mp3": "MP3", "opus": "Opus", "aac": "AAC", "flac": "FLAC", "mulaw": "μ-law", "alaw": "A-law"}
    for name, label in labels.items():
        page.locator("#speak-response-format").select_option(name)
        take = make_take(page, "one two three four five six seven eight " + "mute " * 300)
        expect(take.get_by_role("slider")).not_to_have_value("0")
        press(take, "Stop")
        expect(take.get_by_role("status")).to_have_text("Stopped")
        take = make_take(page, "one two")
        saved = downloaded(take, label)
        played, rate = decode(downloaded(take, "WAV"))
        if name in ("mulaw", "alaw"):
            assert saved == scripted_server.post({"input": "one two", "response_format": name}).content
            assert played.tolist() == decode(saved, name, 8000)[0].tolist()
        else:
            assert len(decode(saved)[0]) / decode(saved)[1] == pytest.approx(0.5, abs=0.15)
        spectrum = np.abs(np.fft.rfft(played[rate // 10 : rate // 5], rate))
        assert spectrum.argmax() == pytest.approx(puppet.pitch("one"), abs=4), name
    scripted_server.wait_until_idle()


def test_failures_appear_beside_their_cause_on_a_phone(scripted_server, visit):
    page = visit(scripted_server, "speak", PHONE)
    text = page.get_by_label("Text", exact=True)
    for typed, message in ((" ", "Type something"), ('a <break time="99s"/>', "The text has a mistake")):
        text.fill(typed)
        press(page, "Speak")
        expect(page.locator("#speak-input + .problem")).to_contain_text(message)
        expect(text).to_be_focused()
    expect(page.locator(".take")).to_have_count(0)
    take = make_take(page, "one two slow fail")
    expect(take.get_by_role("alert")).to_contain_text("told to")
    expect(take.get_by_role("alert")).to_be_in_viewport()
    expect(take.get_by_role("status")).to_have_text("Failed")
    check_appearance(page, "speak-failed")
    take = make_take(page, "minute " + "slow " * 300)
    expect(take.get_by_role("status")).to_have_text("Generating…")
    check_appearance(page, "speak-busy")
    page.reload()
    expect(take).to_contain_text("The page was closed before this was finished.")
    scripted_server.wait_until_idle()


def test_a_take_repeats_from_its_seed_and_a_voice_is_designed(servers, visit):
    page = visit(server := servers("voice_design"))
    assert {"instructions", "language", "seed", "max_seconds"} < fields(page)
    page.get_by_text("Sampling", exact=True).click()
    page.locator("#speak-temperature").fill("0.9")  # This server is greedy without it.
    page.get_by_label("Voice and style").fill("A calm voice")
    page.get_by_label("Length limit").first.fill("0.8")
    take = make_take(page, "Hello there.")
    first = downloaded(take, "WAV")
    expect(take).to_contain_text("Temperature 0.9")
    seed = figure(take, "Seed").inner_text()
    page.locator("#speak-form [name=input]").fill("A draft")
    press(take, "Reuse")
    press(page.locator("#speak-form"), "Undo")
    expect(page.locator("#speak-form [name=input]")).to_have_value("A draft")
    press(take, "Reuse")
    expect(page.locator("#speak-seed")).to_have_value(seed)
    again = downloaded(make_take(page, "Hello there."), "WAV")
    # The codes are compared, because timing decides the vocoder's chunks, and they how a sample rounds.
    codes, same_codes = (
        [row for tensors, _ in take for row in tensors["codes"].tolist()] for take in server.drain_tap()
    )
    assert (same_codes, again[:44], len(again)) == (codes, first[:44], len(first))
    assert np.abs(np.frombuffer(again[44:], "<i2").astype(int) - np.frombuffer(first[44:], "<i2")).max() <= 1
    check_appearance(page, "speak-all-controls")
    open_tab(page, "Voices")
    assert fields(page) == {"sample", "name", "prompt", "script_hint"}
    page.get_by_label("Name", exact=True).fill("sailor")
    page.get_by_label("Description").first.fill("Hoarse and kind")
    page.get_by_label("Sample text").fill("Hi.")
    press(page, "Save voice")
    expect(page.locator(".voice").first).to_contain_text("Designed · Hoarse and kind")
    assert server.http.delete("/v1/audio/voices/sailor").json()["deleted"]


def test_each_song_has_its_own_progress_and_outcome(songs, visit):
    page = visit(songs)
    assert tabs(page) == ["Songs"]
    assert fields(page) == {*SONG_FIELDS, "cot"}
    check_appearance(page, "songs-empty")
    page.get_by_label("Sing from a score").select_option("melody")
    page.locator("#songs-max-seconds").fill("1")
    # The server makes each song, but its reply is held back. So the polls cannot come too late.
    held = []
    page.route("**/v1/audio/speech", lambda route: held.append((route, route.fetch(timeout=120_000))))
    takes = page.locator(".take")
    for count in (1, 2):
        press(page, "Sing")
        expect(takes).to_have_count(count)
        # Playwright runs the route's handler only while it is being called.
        eventually(lambda count=count: page.wait_for_timeout(50) or len(held) == count, "the song")
        expect(takes.first).to_contain_text(re.compile(r"(Synthesising|Decoding): \d+%"))
    expect(takes.get_by_role("progressbar")).to_have_count(2)
    check_appearance(page, "songs-busy")
    press(takes.last, "Stop")
    expect(takes.last.get_by_role("status")).to_have_text("Stopped")
    expect(takes.last.locator(".song-progress")).to_have_count(0)
    expect(takes.first.get_by_role("progressbar")).to_be_visible()
    route, reply = held[1]
    route.fulfill(response=reply)
    assert downloaded(takes.first, "WAV")[44:] == reply.body()
    expect(figure(takes.first, "Seed")).to_have_text(reply.headers["x-seed"])
    takes.first.get_by_text("Score", exact=True).click()
    expect(takes.first.locator(".score")).to_contain_text("<")
    check_appearance(page, "songs-done")
    page.unroute("**/v1/audio/speech")
    page.route("**/v1/audio/speech", lambda route: route.abort(), times=1)
    press(page, "Sing")
    expect(takes.first.get_by_role("alert")).to_contain_text("The server cannot be reached.")
    page.locator("#songs-max-seconds").fill("600")
    press(page, "Sing")
    expect(page.locator("#songs-max-seconds + .problem")).to_contain_text("cannot keep to that length")
    expect(takes).to_have_count(3)
    expect(takes.first.get_by_role("alert")).to_contain_text("The server cannot be reached.")
    check_appearance(page, "songs-failed")


def test_a_song_that_can_stream_is_streamed_with_its_guidance(music3, visit):
    page = visit(music3)
    assert fields(page) == SONG_FIELDS
    page.locator("#songs-guidance-scale").fill("2.5")
    page.locator("#songs-max-seconds").fill("0.4")
    page.locator("#songs-seed").fill("3")
    with page.expect_request("**/v1/audio/speech") as sent:
        press(page, "Sing")
    request = sent.value.post_data_json
    assert (request.pop("stream_format"), request["extra_params"]) == ("sse", {"guidance_scale": 2.5})
    take = page.locator(".take")
    samples = np.frombuffer(downloaded(take, "WAV")[44:], "<i2")
    # The second request finds its prompt in the prefix cache, which rounds differently.
    np.testing.assert_allclose(samples, music3.speak(request), atol=1, rtol=0)
    expect(take).to_contain_text("Guidance 2.5")
    expect(figure(take, "First sound")).to_be_visible()
