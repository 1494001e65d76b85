"""Holds Realtime calls with a local voice-chat server, each talking and listening in turn, in real time.

python -m benchmarks.realtime PORT SPEECH_FILE SECONDS CALLS [CALLS ...]

SPEECH_FILE is a few seconds of one real sentence, which every caller says in every turn. A line gives, for each
number of calls, the time from `speech_stopped` to the reply's first audio, and the share of replies in which a listener
with no buffer ran out of audio. It exits with 1 if a turn got no whole reply.

Random weights never end a reply. So its text is held to 40 tokens, and the caller cancels it once it has received
`--reply-seconds` of audio, and then plays those. Shorter replies give one call more turns in the same time.
The server drafts a reply from 160 ms of silence on, so `--silence-ms 160` shows the time that this hides.
"""

import argparse
import asyncio
import base64
import json
import sys
import time
from collections import Counter, deque
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np
import soundfile
import soxr

from omni_serve.bench.listener import Listener

RATE = 24_000
FRAME_SECONDS = 0.02
FRAME_BYTES = round(2 * RATE * FRAME_SECONDS)
REPLY_TOKENS = 40
REPLY_TIMEOUT_SECONDS = 10
ANSWERED = ("completed", "max_output_tokens", "client_cancelled")


@dataclass
class Results:
    first_sound: list[float] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    replies_with_gaps: int = 0


def append_event(frame: bytes) -> str:
    audio = base64.b64encode(frame.ljust(FRAME_BYTES, b"\0")).decode()
    return json.dumps({"type": "input_audio_buffer.append", "audio": audio})


class Caller:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, options: argparse.Namespace, results: Results) -> None:
        self._socket = socket
        self._options = options
        self._results = results
        self._unsaid: deque[str] = deque()

    async def record(self, delay: float) -> None:
        """A microphone: it sends what is still to be said, and silence otherwise."""
        silence = append_event(b"")
        due = time.monotonic() + delay
        while True:
            await asyncio.sleep(due - time.monotonic())
            await self._socket.send_str(self._unsaid.popleft() if self._unsaid else silence)
            due += FRAME_SECONDS

    async def converse(self, speech: list[str], begins_at: float, last_turn_at: float) -> None:
        while begins_at <= last_turn_at:
            await asyncio.sleep(begins_at - time.monotonic())
            self._unsaid += speech
            try:
                begins_at = await asyncio.wait_for(self._listen(), len(speech) * FRAME_SECONDS + REPLY_TIMEOUT_SECONDS)
            except TimeoutError:
                self._results.outcomes["unanswered"] += 1
                return
            except aiohttp.WSMessageTypeError:
                self._results.outcomes["closed"] += 1
                return

    async def _listen(self) -> float:
        """Receives one reply, and returns when it will have been played."""
        listener = Listener(asked_at=0.0, least_seconds=0.0)
        wanted = self._options.reply_seconds
        while (event := await self._socket.receive_json())["type"] != "response.done":
            now = time.monotonic()
            if event["type"] == "error" and event["error"]["code"] != "response_cancel_not_active":
                self._results.outcomes["error"] += 1
            elif event["type"] == "input_audio_buffer.speech_stopped":
                listener.asked_at = now
            elif event["type"] == "response.output_audio.delta" and listener.seconds < wanted:
                was_silent = listener.first_sound is None
                listener.hear(min(wanted, listener.seconds + len(base64.b64decode(event["delta"])) / 2 / RATE), now)
                if was_silent and listener.first_sound is not None:
                    self._results.first_sound.append(listener.first_sound)
                if listener.seconds == wanted:
                    await self._socket.send_json({"type": "response.cancel"})
        response = event["response"]
        outcome = (response["status_details"] or {}).get("reason", response["status"])
        self._results.outcomes["silent" if outcome in ANSWERED and not listener.seconds else outcome] += 1
        self._results.replies_with_gaps += listener.has_gap
        return max(time.monotonic(), listener.runs_out_at)


async def measure(options: argparse.Namespace, speech: list[str], calls: int) -> dict[str, Any]:
    """The callers' first turns are spread evenly over the length of one, so the load is steady from the start."""
    detection = {"type": "server_vad", "silence_duration_ms": options.silence_ms}
    hearing = {"transcription": {"language": "en"}, "turn_detection": detection}
    session = {"type": "realtime", "max_output_tokens": REPLY_TOKENS, "audio": {"input": hearing}}
    question_seconds = len(speech) * FRAME_SECONDS + options.silence_ms / 1000
    spacing = (question_seconds + options.reply_seconds) / calls
    results = Results()
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        callers = []
        for index in range(calls):
            socket = await stack.enter_async_context(http.ws_connect(f"ws://127.0.0.1:{options.port}/v1/realtime"))
            await socket.send_json({"type": "session.update", "session": session})
            callers.append(Caller(socket, options, results))
            stack.callback(asyncio.create_task(callers[-1].record(FRAME_SECONDS * index / calls)).cancel)
        began = time.monotonic()
        last_turn_at = began + options.seconds - question_seconds
        await asyncio.gather(
            *(caller.converse(speech, began + index * spacing, last_turn_at) for index, caller in enumerate(callers))
        )
    line = {"calls": calls, "replies": len(results.first_sound), "outcomes": results.outcomes}
    if not results.first_sound:
        return line
    p50, p95 = np.percentile(results.first_sound, [50, 95])
    return line | {
        "first_sound_p50_ms": round(1000 * p50, 1),
        "first_sound_p95_ms": round(1000 * p95, 1),
        "share_with_gaps": round(results.replies_with_gaps / len(results.first_sound), 4),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("port", type=int)
    parser.add_argument("speech_file")
    parser.add_argument("seconds", type=float, help="by when each load's last turn has ended")
    parser.add_argument("calls", type=int, nargs="+")
    parser.add_argument("--reply-seconds", type=float, default=5)
    parser.add_argument("--silence-ms", type=int, default=500, help="silence_duration_ms")
    options = parser.parse_args()
    samples, rate = soundfile.read(options.speech_file, dtype="int16", always_2d=True)
    pcm = soxr.resample(samples[:, 0], rate, RATE).tobytes()
    speech = [append_event(pcm[start : start + FRAME_BYTES]) for start in range(0, len(pcm), FRAME_BYTES)]
    has_failed = False
    for calls in options.calls:
        line = asyncio.run(measure(options, speech, calls))
        print(json.dumps(line), flush=True)
        has_failed |= not line["replies"] or any(outcome not in ANSWERED for outcome in line["outcomes"])
    sys.exit(has_failed)
