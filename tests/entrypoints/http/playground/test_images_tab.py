import io
import re

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import MARKUP, check_appearance, downloaded, fields, figure, press, tabs, upload
from tests.support.diffusion import MOST_DIFFERENCE, difference, frames_of, oracle, photo, saved

FINISHED = '.picture[aria-busy="false"]'


def test_drawing_keeping_and_editing(image_server, visit):
    page = visit(image_server)
    assert tabs(page) == ["Images"]
    assert fields(page) == {"prompt", "size", "n", "negative_prompt", "num_inference_steps", "guidance_scale", "seed"}
    page.get_by_label("Description", exact=True).last.fill(MARKUP)
    page.get_by_label("Size").select_option("512x512")
    for name, value in (("n", 2), ("num-inference-steps", 4), ("seed", 7)):
        page.locator(f"#images-{name}").fill(str(value))
    press(page, "Draw")
    cards = page.locator(FINISHED)
    expect(cards).to_have_count(2)
    page.reload()
    expect(figure(cards, "Seed")).to_have_text(["7", "8"])
    expect(cards.first.locator(".prompt")).to_have_text(MARKUP)
    pixels = np.asarray(Image.open(io.BytesIO(downloaded(cards.last, "PNG"))))
    expected = oracle(image_server.checkpoints["sana"], 8, "512x512", prompt=MARKUP, num_inference_steps=4)
    assert difference(pixels, expected) <= MOST_DIFFERENCE
    check_appearance(page, "images")

    press(cards.last, "Edit")
    expect(page.locator("#model")).to_have_value("edit")
    expect(page.locator("#images-sources img")).to_have_count(1)
    upload(page.locator("#images-tab"), "more.png", saved(photo(64, 64)), "image/png")
    expect(page.get_by_role("alert")).to_have_text("This model takes 1 picture at once.")
    for name, value in (("n", 1), ("num-inference-steps", 2)):
        page.locator(f"#images-{name}").fill(str(value))
    press(page, "Draw")
    expect(figure(cards, "Model")).to_have_text(["edit", "sana", "sana"], timeout=90_000)
    check_appearance(page, "images-edit")

    press(page, "Remove picture 1")
    press(page, "Draw")
    expect(page.get_by_role("alert")).to_have_text("Add a picture to edit.")
    press(cards.first, "Use these settings")
    expect(page.locator("#images-sources img")).to_have_count(1)
    press(cards.last, "Use these settings")
    expect(page.locator("#images-sources img")).to_have_count(0)  # With a model that edits, it would be edited.
    expect(page.locator("#model")).to_have_value("sana")
    expect(page.locator("#images-seed")).to_have_value("8")
    press(cards.first, "Delete")
    page.reload()
    expect(cards).to_have_count(2)


def test_previews_progress_and_stopping(image_server, visit):
    page = visit(image_server)
    page.locator("#model").select_option("qwen")
    page.get_by_label("Size").select_option("512x512")
    page.locator("#images-n").fill("10")
    page.get_by_role("spinbutton", name="Steps").fill("20")
    press(page, "Draw")
    expect(page.get_by_alt_text("A preview").first).to_be_visible()
    expect(page.locator("#images-state")).to_contain_text("of 200")
    press(page, "Stop")
    expect(page.locator('.picture[aria-busy="true"]')).to_have_count(0)
    image_server.wait_until_idle()
    assert page.locator(FINISHED).count() < 10

    page.locator("#images-prompt").fill("x" * 600)
    press(page, "Draw")
    expect(page.get_by_role("alert")).to_have_text(
        "The description has 600 tokens, and this model reads 507. Shorten it."
    )


def test_a_video_is_made_and_kept(image_server, visit):
    page = visit(image_server)
    page.locator("#model").select_option("video")
    assert {"seconds", "n"} & fields(page) == {"seconds"}
    page.get_by_label("Size").select_option("832x480")
    page.get_by_label("Length (seconds)").fill("0.3")
    page.get_by_role("spinbutton", name="Steps").fill("1")
    press(page, "Draw")
    expect(page.locator(FINISHED)).to_have_count(1)
    page.reload()
    expect(page.locator("video")).to_have_js_property("videoWidth", 832)
    assert frames_of(downloaded(page.locator(FINISHED), "MP4")).shape == (5, 480, 832, 3)
    check_appearance(page, "video")


def test_the_form_keeps_to_the_chosen_models_limits(image_server, visit):
    listing = image_server.http.get("/v1/models").json()
    editor = next(model for model in listing["data"] if model["id"] == "edit")["capabilities"]["image"]
    assert (editor["max_side"], editor["max_sources"]) == (3840, 1)
    editor |= {"max_side": 1024, "max_sources": 2}
    page = visit(image_server)
    page.route("**/v1/models", lambda route: route.fulfill(json=listing))
    page.reload()
    page.locator("#model").select_option("edit")
    expect(page.locator("#images-size option")).to_have_text(["Default", *map(re.compile, ["512", "768", "1024"])])
    for count in (1, 2):
        upload(page.locator("#images-tab"), "a.png", saved(photo(64, 64)), "image/png")
        expect(page.locator("#images-sources img")).to_have_count(count)
    page.locator("#model").select_option("video")
    press(page, "Draw")
    expect(page.get_by_role("alert")).to_have_text("Remove a picture: this model takes 1 at once.")
