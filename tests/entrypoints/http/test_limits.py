"""What one caller's bytes can buy. benchmarks/isolation.py times the same inputs beside another caller's stream."""

import base64
import json
import socket
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import numpy as np
import psutil
import pytest

from omni_serve.entrypoints.http.bodies import BUDGET_BYTES, FREE_BYTES, BodyBudget, Lease
from omni_serve.media.audio.clips import tone_data_url
from omni_serve.tasks.speech.narration import UNFINISHED_SECONDS
from tests.support.puppet import sound
from tests.support.server import Server, eventually
from tests.support.wire import events_in, receive, refusal, samples_in, tell, until

MIB = 2**20
STREAMED = {"stream_audio": True, "response_format": "pcm"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """It admits four requests, and queues none."""
    models = {"speaker": {"follows_tokens": True}, "cloner": {"clones": True}}
    limits = ("--max-num-seqs", 4, "--max-queue", 0, "--stall-timeout", 60, "--max-upload-mib", 40)
    with Server.puppets(tmp_path_factory.mktemp("small"), models, *limits) as server:
        yield server.wait_until_ready()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def raw_reply(server, *parts):
    """The status and the error of a request that the server may answer before it has all been sent."""
    with connect(server) as connection:
        with suppress(ConnectionError):
            for part in parts:
                connection.sendall(part)
        return read_refusal(connection)


def read_refusal(connection):
    reply = b""
    while not reply.endswith(b"}}"):
        reply += connection.recv(4096) or pytest.fail(f"the connection closed after {reply}")
    head, _, body = reply.partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)["error"]["message"]


def upload_head(length):
    return b"POST /v1/audio/speech HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % length


@pytest.mark.parametrize(
    "head",
    [
        [b"GET /health HTTP/1.1\r\nx: ", b"y" * 4 * MIB],
        [b"GET /health?", b"y" * 4 * MIB],
        [b"GET /health HTTP/1.1\r\n" + b"x: y\r\n" * 12_000 + b"\r\n"],
    ],
    ids=["one header", "the URL", "many headers"],
)
def test_a_large_head_is_refused_before_it_ends(small, head):
    assert raw_reply(small, *head) == (431, "The URL and the headers are over 64 KiB.")


def test_large_cookies_and_chunked_bodies_are_usual(small):
    assert small.http.get("/health", headers={"cookie": "x" * 60_000}).status_code == 200
    body = json.dumps({"input": "one", "response_format": "pcm", "unknown": "x" * 9000}).encode()
    reply = small.http.post("/v1/audio/speech", content=(body[at : at + 1] for at in range(len(body))))
    assert reply.content == sound("one").tobytes()


@pytest.mark.parametrize(("protocol", "in_one_piece"), [(b"h2c", True), (b"h2c", False), (b"TLS/1.3", True)])
def test_an_offer_of_another_protocol_is_declined_and_its_body_is_read(small, protocol, in_one_piece):
    offer = b"POST /v1/audio/speech HTTP/1.1\r\nconnection: Upgrade, HTTP2-Settings\r\nupgrade: %s\r\n" % protocol
    with connect(small) as connection:
        for word in ("one", "two"):
            body = json.dumps({"input": word, "response_format": "pcm"}).encode()
            head = offer + b"content-length: %d\r\n\r\n" % len(body)
            for part in [head + body] if in_one_piece else [head[:-9], head[-9:], body]:
                connection.sendall(part)
                time.sleep(0.02)
            reply = HTTPResponse(connection)
            reply.begin()
            assert reply.read() == sound(word).tobytes()


def test_a_body_in_very_many_chunks_is_refused(small):
    head = b"POST /v1/audio/speech HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
    status, message = raw_reply(small, head, b"1\r\n \r\n" * 100_001)
    assert (status, "over 100,000 chunks" in message) == (413, True)


@pytest.mark.parametrize(
    ("kind", "mib", "problem"),
    [
        (b"multipart/form-data", 41, "over 40 MiB. Compress the recording, or raise --max-upload-mib."),
        (b"application/json", 33, "over 32 MiB."),
    ],
)
def test_only_a_form_with_a_recording_has_the_upload_limit(small, kind, mib, problem):
    head = b"POST /v1/audio/transcriptions HTTP/1.1\r\ncontent-type: %s\r\n" % kind
    refused = (413, f"The body is {problem}")
    assert raw_reply(small, head + b"content-length: %d\r\n\r\n" % (mib * MIB)) == refused
    chunks = [b"100000\r\n%s\r\n" % bytes(MIB)] * mib
    assert raw_reply(small, head + b"transfer-encoding: chunked\r\n\r\n", *chunks) == refused


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        (dict.fromkeys(map(str, range(300)), 0), "256 fields"),
        ({"items": [dict.fromkeys(map(str, range(60_000)), 0)]}, "50,000 keys"),
        ({"x": [0] * 200_001}, "200,000 values"),
        ({"x": "é" + "a" * 3_000_000}, "2,000,000 characters"),
    ],
)
@pytest.mark.parametrize("route", ["audio/speech", "audio/speech/batch", "audio/voices", "omni/sleep"])
def test_every_json_route_has_the_same_limits(small, route, fields, limit):
    assert limit in refusal(small.http.post(f"/v1/{route}", json=fields), 413)["message"]


def test_a_part_that_is_not_audio_is_small_even_as_a_file(small):
    def store(embedding):
        return small.http.post("/v1/audio/voices", data={"name": "x"}, files={"speaker_embedding": embedding})

    assert refusal(store(b"[" + b"0," * MIB + b"0]"), 413)["param"] == "speaker_embedding"
    assert store(b"\xef\xbb\xbf[0.5,\r\n 1]\r\n").json()["embedding_dim"] == 2


def test_a_large_body_is_parsed_elsewhere_and_means_the_same(small):
    body = {"model": "cloner", "input": "één", "ref_audio": tone_data_url(30, 48_000), "ref_text": "a"}
    assert len(json.dumps(body)) > 3 * MIB
    assert np.array_equal(small.speak(body), sound("één"))


def test_a_body_has_a_deadline_as_a_whole(tmp_path):
    with (
        Server.puppet(tmp_path, "--stall-timeout", 1) as server,
        connect(server.wait_until_ready()) as read,
        connect(server) as unread,
    ):
        read.sendall(upload_head(1000))
        unread.sendall(b"GET /health HTTP/1.1\r\ncontent-length: 1000\r\n\r\n")

        def trickle():
            for _ in range(600):
                with suppress(ConnectionError):
                    read.sendall(b" ")
                unread.sendall(b" ")
                time.sleep(0.1)

        with pytest.raises(ConnectionError):
            trickle()
        assert read_refusal(read) == (408, "The body did not arrive within 10 s.")


def test_uploads_that_trickle_make_way_for_those_that_arrive(small):
    count = BUDGET_BYTES // (30 * MIB) + 3
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(small)) for _ in range(count)]
        for connection in connections:
            connection.sendall(upload_head(31 * MIB) + b" " * 30 * MIB)
        assert np.array_equal(small.speak({"input": "one", "unknown": "x" * 20 * MIB}), sound("one"))
        status, message = read_refusal(connections[0])
        assert (status, "limit of 512 MiB of uploads" in message) == (429, True)
        connections[-1].sendall(b" " * MIB)
        assert read_refusal(connections[-1])[0] == 400  # It was read whole, and is not JSON.


def test_the_budget_never_evicts_a_request_that_is_being_served_nor_counts_a_small_one():
    budget = BodyBudget(10 * MIB)
    evicted = []

    def lease(name, size):
        held = Lease(budget)
        held.on_eviction = lambda: evicted.append(name)
        held.resize(size)
        return held

    served = lease("served", 9 * MIB)
    served.on_eviction = None
    lease("late", 2 * MIB)
    for _ in range(100):
        lease("small", FREE_BYTES)
    assert (evicted, budget.used) == (["late"], 9 * MIB)
    served.release()
    assert (budget.used, budget.leases) == (0, set())


def test_websocket_messages_that_never_end_count_against_the_budget(small):
    with ExitStack() as stack:
        sockets = [stack.enter_context(small.socket()) for _ in range(BUDGET_BYTES // (30 * MIB) + 2)]
        frame = b"\x82\xff" + (31 * MIB).to_bytes(8) + bytes(4 + 30 * MIB)
        before = psutil.Process(small.process.pid).num_fds()
        for one in sockets:
            one.socket.sendall(frame)
        eventually(lambda: sockets[0].close_code == 1006, "the first to be dropped", 8)
        assert psutil.Process(small.process.pid).num_fds() >= before - 3  # The others are kept.


def test_a_flood_of_small_messages_is_taken_whole(small):
    with small.socket() as live:
        tell(live, "session.config", **STREAMED)
        for piece in ["one", *[" "] * 5000, "two"]:
            tell(live, "input.text", text=piece)
        tell(live, "input.done")
        assert np.array_equal(samples_in(until(live, "session.done")), sound("one two"))


@pytest.mark.parametrize("granularity", ["none", "sentence", "token"])
def test_a_socket_that_has_nothing_to_say_holds_no_slot_or_encoder(small, granularity):
    def held():
        metrics = small.metrics()
        return metrics["requests_in_flight", None], metrics["encoder_streams_running", None]

    with small.socket() as live:
        tell(live, "session.config", split_granularity=granularity, stream_audio=True, response_format="mulaw")
        tell(live, "input.text", text="One two. Three ")
        heard = [] if granularity == "none" else [receive(live), receive(live)]

        def idle():
            tell(live, "input.text", text="")
            return held() == (0, 0)

        eventually(idle, "the slot to be given up", 3 * UNFINISHED_SECONDS)
        with ExitStack() as others:  # It comes back although the server has filled up meanwhile.
            for _ in range(4):
                others.enter_context(small.hanging_request({"input": "minute " * 500, "response_format": "pcm"}))
            eventually(lambda: held()[0] == 4, "the server to be full")
            tell(live, "input.text", text="four")
            tell(live, "input.done")
            heard += until(live, "session.done")
    if granularity == "none":  # Nothing of it had been admitted.
        assert events_in(heard, "error")[0]["code"] == "overloaded"
    else:
        assert " ".join(done["sentence_text"] for done in events_in(heard, "audio.done")) == "One two. Three four"
        assert sum(done["total_bytes"] for done in events_in(heard, "audio.done")) == 8_000
    small.wait_until_idle()


@pytest.mark.parametrize("response_format", ["pcm", "mp3"])
def test_a_batch_larger_than_the_limit_takes_turns(small, response_format):
    small.wait_until_idle()
    items = [{"input": f"slow {number}"} for number in range(32)]
    reply = small.http.post("/v1/audio/speech/batch", json={"items": items, "response_format": response_format}).json()
    assert (reply["succeeded"], reply["failed"]) == (32, 0)
    if response_format == "pcm":
        assert base64.b64decode(reply["results"][31]["audio_data"]) == sound("slow 31").tobytes()


@pytest.mark.parametrize("content", [b'{"keepsake":{"a":' + b"[" * 100_000, b'{"name":"\xff"}'], ids=["deep", "bytes"])
def test_one_bad_voice_file_spoils_no_other(small, content):
    for name in ("good", "bad"):
        before = set(small.voices_dir.glob("*.voice"))
        small.http.delete(f"/v1/audio/voices/{name}")
        before &= set(small.voices_dir.glob("*.voice"))
        small.http.post("/v1/audio/voices", json={"name": name, "speaker_embedding": [1]}).raise_for_status()
    (path,) = set(small.voices_dir.glob("*.voice")) - before
    path.write_bytes(content)
    names = [voice["id"] for voice in small.http.get("/v1/audio/voices").json()["voices"]]
    assert ("good" in names, "bad" in names) == (True, False)
    assert "is damaged" in refusal(small.post({"input": "one", "voice": "bad"}))["message"]


def test_a_worker_that_hangs_while_it_is_restarted_is_replaced(tmp_path):
    with Server.puppet(tmp_path, "--load-timeout", 10) as server:
        (worker,) = server.wait_until_ready().workers
        (tmp_path / "stuck").touch()
        worker.kill()
        eventually(lambda: "Loading took over 10 s" in server.log, "the time limit")
        (tmp_path / "stuck").unlink()
        assert np.array_equal(server.wait_until_ready().speak({"input": "one"}), sound("one"))


def test_a_model_that_never_loads_ends_the_server(tmp_path):
    (tmp_path / "stuck").touch()
    with Server.puppet(tmp_path, "--init-timeout", 3) as server:
        assert server.process.wait(120) == 1
        assert "Loading took over 3 s. If the disk is that slow, raise --load-timeout." in server.log
