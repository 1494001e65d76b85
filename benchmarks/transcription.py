"""Transcription's speed targets. Each command starts its own server, and exits with 1 if it misses its target.

python -m benchmarks.transcription whisper    our time over plain transformers' on the CPU: whisper-base on jfk.wav
python -m benchmarks.transcription chat       the same for 40 tokens of SmolLM2
python -m benchmarks.transcription hour       one MP3 of an hour, on Whisper turbo's shape with random weights
python -m benchmarks.transcription hour --tiny --minutes 5     checks that command on a CPU, with no target

OMNI_SERVE_REFERENCE_DATA must name the folder that has `recordings`. `hour` passes other options on to `serve`.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import httpx
import numpy as np
import psutil
import soundfile
import torch
from numpy.typing import NDArray
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer, WhisperForConditionalGeneration, WhisperProcessor

from benchmarks.random_whisper import TINY, TURBO, write_whisper
from benchmarks.serving import serve
from omni_serve.media.audio.clips import decode_clip
from omni_serve.media.audio.speech_windows import cut_windows
from omni_serve.tasks.transcription.adapter import TRANSCRIPTION_RATE
from omni_serve.tasks.transcription.recording import RECORDING_LIMITS

MAX_RATIO = 1.1
MIN_TIMES_REAL_TIME = 300
TOKENS_PER_SECOND = 4
WHISPER = "openai/whisper-base"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TOKENS = 40


def compare(name: str, ours: Callable[[int], str], plain: Callable[[int], str], rounds: int) -> bool:
    """The two take turns, so that a busy machine slows both. Each gets the round's number, and returns its text."""
    seconds: dict[Callable[[int], str], list[float]] = {ours: [], plain: []}
    same_texts = 0
    for number in range(rounds + 1):
        texts = set()
        for side in (ours, plain) if number % 2 else (plain, ours):
            time.sleep(0.3)  # The other side's threads spin for a while after their work.
            began = time.perf_counter()
            texts.add(side(number).strip())
            seconds[side].append(time.perf_counter() - began)
        same_texts += number > 0 and len(texts) == 1
    our_seconds, plain_seconds = (statistics.median(seconds[side][1:]) for side in (ours, plain))  # Less the warm-up.
    ratio = our_seconds / plain_seconds
    figures = {"ours_s": round(our_seconds, 3), "transformers_s": round(plain_seconds, 3), "ratio": round(ratio, 2)}
    print(json.dumps({"case": name, **figures, "rounds": rounds, "rounds_with_the_same_text": same_texts}))
    return ratio <= MAX_RATIO


def measure_whisper(recordings: Path, rounds: int) -> bool:
    processor = WhisperProcessor.from_pretrained(WHISPER)
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    file = recordings / "jfk.wav"

    def case(http: httpx.Client, name: str, fields: dict[str, str]) -> bool:
        def ours(_: int) -> str:
            reply = http.post("/v1/audio/transcriptions", files={"file": file.read_bytes()}, data=fields)
            return reply.raise_for_status().json()["text"]

        def plain(_: int) -> str:
            samples, rate = soundfile.read(file, dtype="float32")
            features = processor(samples, sampling_rate=rate, return_tensors="pt").input_features
            return processor.batch_decode(model.generate(features, **fields), skip_special_tokens=True)[0]

        return compare(f"whisper-base on jfk.wav, {name}", ours, plain, rounds)

    with serve(WHISPER, cpu=True) as (http, _):
        return all([case(http, "language detected", {}), case(http, "language given", {"language": "en"})])


def measure_chat(rounds: int) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)

    def messages(number: int) -> list[dict[str, str]]:
        """They differ from their first block on, so that vLLM's prefix cache spares us nothing."""
        system = {"role": "system", "content": f"Call {number}. You are a helpful guide."}
        return [system, {"role": "user", "content": "Tell me at length what to see on a first visit to Lisbon."}]

    def ours(number: int) -> str:
        body = {"messages": messages(number), "temperature": 0, "max_tokens": CHAT_TOKENS, "ignore_eos": True}
        reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
        assert reply["usage"]["completion_tokens"] == CHAT_TOKENS
        return reply["choices"][0]["message"]["content"]

    def plain(number: int) -> str:
        prompt = tokenizer.apply_chat_template(messages(number), add_generation_prompt=True, return_tensors="pt")
        (ids,) = model.generate(**prompt, do_sample=False, min_new_tokens=CHAT_TOKENS, max_new_tokens=CHAT_TOKENS)
        return tokenizer.decode(ids[-CHAT_TOKENS:], skip_special_tokens=True)

    with serve(SMOLLM, cpu=True) as (http, _):
        return compare(f"{CHAT_TOKENS} tokens of SmolLM2", ours, plain, rounds)


def find_speech(samples: NDArray[np.float32]) -> tuple[float, int]:
    """The seconds of speech, and the windows."""
    windows = cut_windows(samples, 30, find_speech=True)
    return sum(window.stop - window.start for window in windows) / TRANSCRIPTION_RATE, len(windows)


def write_recording(samples: NDArray[np.float32], path: Path, minutes: int) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libmp3lame", 44_100, layout="mono", bit_rate=64_000)
        for minute in np.split(samples, minutes):
            frame = av.AudioFrame.from_ndarray(minute[None], "flt", "mono")
            frame.sample_rate = TRANSCRIPTION_RATE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def generated_tokens(http: httpx.Client) -> float:
    time.sleep(1)  # A worker reports a few times a second.
    samples = (
        sample for family in text_string_to_metric_families(http.get("/metrics").text) for sample in family.samples
    )
    return sum(sample.value for sample in samples if sample.name == "omni_serve_generated_tokens_total")


def measure_hour(recordings: Path, minutes: int, tiny: bool, options: list[str]) -> bool:
    """Real speech is repeated, so that Silero has its usual work. The recording is made while the server starts."""
    once, _ = decode_clip((recordings / "multilingual.mp3").read_bytes(), RECORDING_LIMITS)
    samples = np.resize(once, 60 * minutes * TRANSCRIPTION_RATE)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        recording = Path(folder, "talk.mp3")
        writing = pool.submit(write_recording, samples, recording, minutes)
        speech_seconds, num_windows = find_speech(samples)
        tokens = round(TOKENS_PER_SECOND * speech_seconds / num_windows)
        write_whisper(Path(folder, "whisper"), TINY if tiny else TURBO, tokens)
        with serve(f"{folder}/whisper", *options, cpu=False) as (http, pid):
            writing.result()

            def transcribe(path: Path) -> dict[str, Any]:
                with path.open("rb") as file:
                    return http.post("/v1/audio/transcriptions", files={"file": file}).raise_for_status().json()

            transcribe(recordings / "multilingual.mp3")
            tokens_before = generated_tokens(http)
            memory_before = psutil.Process(pid).memory_info().rss
            began = time.perf_counter()
            audio_seconds = transcribe(recording)["usage"]["seconds"]
            seconds = time.perf_counter() - began
            figures = {
                "case": f"{minutes} minutes on {'a tiny' if tiny else 'the turbo'} shape, random weights",
                "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
                "seconds": round(seconds, 1),
                "times_real_time": round(audio_seconds / seconds),
                "windows": num_windows,
                "tokens_per_second_of_speech": round((generated_tokens(http) - tokens_before) / speech_seconds, 2),
                "api_process_grew_mib": (psutil.Process(pid).memory_info().rss - memory_before) >> 20,
            }
    print(json.dumps(figures))
    return tiny or audio_seconds / seconds >= MIN_TIMES_REAL_TIME


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["whisper", "chat", "hour"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--tiny", action="store_true")
    arguments, options = parser.parse_known_args()
    if options and arguments.case != "hour":
        parser.error(f"unrecognized arguments: {' '.join(options)}")
    if arguments.case == "chat":
        sys.exit(not measure_chat(arguments.rounds))
    recordings = Path(os.environ["OMNI_SERVE_REFERENCE_DATA"], "recordings")
    if arguments.case == "whisper":
        sys.exit(not measure_whisper(recordings, arguments.rounds))
    sys.exit(not measure_hour(recordings, arguments.minutes, arguments.tiny, options))


if __name__ == "__main__":
    main()
