"""Loads a server with requests for pictures, and reports how many it makes and how long each takes."""

import random
import time
from collections import Counter
from dataclasses import dataclass

import aiohttp
from rich.table import Table

from omni_serve.bench.load import Load, apply_load, shuffled_sentence
from omni_serve.bench.results import describe_failures, describe_percentiles, percentiles
from omni_serve.bench.target import Target
from omni_serve.errors import StartupError

ROUTE = "/v1/images/generations"
_READ_TIMEOUT_SECONDS = 1800


class ImageTarget(Target):
    def _check_fields(self) -> None:
        if self.fields.get("stream"):
            raise StartupError("--extra cannot set `stream`: with --images, whole replies are timed.")


@dataclass(frozen=True, slots=True)
class ImageResult:
    """The field names are the keys of `omni-serve bench --images --json`."""

    clients: int | None
    rate: float | None
    requests: int
    failures: dict[str, int]
    images_per_s: float
    """From the first request to the last reply, because a picture may take longer than the whole window."""
    latency_ms: dict[str, float]

    @property
    def label(self) -> str:
        return Load(self.clients or 0, self.rate or 0).label


async def measure(target: Target, load: Load, seconds: float) -> ImageResult:
    rng = random.Random(0)
    latencies: list[float] = []
    failures: Counter[str] = Counter()
    num_images = 0

    async def send(due_at: float) -> bool:
        nonlocal num_images
        try:
            async with http.post(
                target.url_of(ROUTE), json={"prompt": shuffled_sentence(rng)} | target.fields
            ) as reply:
                if reply.status != 200:
                    failures[f"HTTP {reply.status}"] += 1
                    return False
                pictures = (await reply.json())["data"]
        except (aiohttp.ClientError, TimeoutError) as error:
            failures[type(error).__name__] += 1
            return False
        latencies.append(time.monotonic() - due_at)
        num_images += len(pictures)
        return True

    began = time.monotonic()
    async with target.open_session(aiohttp.ClientTimeout(sock_read=_READ_TIMEOUT_SECONDS)) as http:
        await apply_load(load, send, began + seconds, rng)
    return ImageResult(
        clients=load.clients or None,
        rate=load.rate or None,
        requests=len(latencies) + failures.total(),
        failures=dict(failures),
        images_per_s=round(num_images / max(seconds, time.monotonic() - began), 3),
        latency_ms=percentiles(latencies),
    )


def table(results: list[ImageResult]) -> Table:
    rows = Table("Load", "Requests", "Failed", "Images/s", "Latency, ms\np50 / p95 / p99")
    for result in results:
        failures = describe_failures(result.failures)
        rows.add_row(
            result.label,
            str(result.requests),
            failures,
            f"{result.images_per_s:g}",
            describe_percentiles(result.latency_ms),
        )
    return rows
