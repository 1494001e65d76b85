"""The Prometheus metrics."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from omni_serve.pipeline.messages import StageStats

_OUTCOMES = ("completed", "truncated", "cancelled", "rejected", "failed")
_FIRST_AUDIO_BUCKETS = (0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2, 5, 10)
_STAGE_GAUGES = {
    "running": ("requests_running", "Requests that hold a slot."),
    "waiting": ("requests_waiting", "Requests waiting for input or a slot."),
    "kv_cache_usage": ("kv_cache_usage_ratio", "The share of KV cache blocks in use."),
}
_STAGE_COUNTERS = {
    "prompt_tokens": "Prompt positions of the requests that started, cached ones included.",
    "cached_tokens": "Prompt positions found in the prefix cache.",
    "generated_tokens": "Frames generated.",
    "preemptions": "Times that a request lost its KV cache and was recomputed.",
    "steps": "Batches run.",
    "step_items": "Items in those batches.",
    "step_seconds": "Time that those batches took.",
}


class Metrics:
    def __init__(self, stages: Mapping[str, StageStats]) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("omni_serve_requests", "Speech requests, by outcome.", ["outcome"], registry=registry)
        self.audio_seconds = Counter("omni_serve_audio_seconds", "Audio generated.", registry=registry)
        self.first_audio = Histogram(
            "omni_serve_first_audio_seconds",
            "From a streamed request's arrival to its first audio.",
            buckets=_FIRST_AUDIO_BUCKETS,
            registry=registry,
        )
        for outcome in _OUTCOMES:
            self.requests.labels(outcome)
        registry.register(_StageCollector(stages))
        ProcessCollector(registry=registry)


class _StageCollector(Collector):
    """Workers report totals rather than increments, so there is no arithmetic here to go wrong."""

    def __init__(self, stages: Mapping[str, StageStats]) -> None:
        self._stages = stages

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for field, (name, description) in _STAGE_GAUGES.items():
            families[field] = GaugeMetricFamily(f"omni_serve_{name}", description, labels=["stage"])
        for field, description in _STAGE_COUNTERS.items():
            families[field] = CounterMetricFamily(f"omni_serve_{field}", description, labels=["stage"])
        for field, family in families.items():
            for stage, stats in self._stages.items():
                family.add_metric([stage], getattr(stats, field))
            yield family
