"""The generation scheduler: vLLM's, told each step who is urgent and who sits out."""

import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput

from omni_serve.engines.vllm.stream import Stream
from omni_serve.pipeline.pacing import by_urgency


class DeadlineScheduler(AsyncScheduler):
    running: list[Stream]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._max_batch = self.vllm_config.additional_config["stage"]["max_batch"]

    def add_request(self, request: Stream) -> None:
        request.priority = request.playback.deadline(time.monotonic())
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        now = time.monotonic()
        if self.waiting:
            self._make_way(now)
        ranked = by_urgency(self.running, now)
        for stream in ranked:
            # When the cache is full, vLLM preempts the highest value: the stream that can best afford it.
            stream.priority = stream.playback.deadline(now)
        decoding = [stream for stream in ranked if not stream.is_prefill_chunk]
        # Leave room for newcomers, so that the step stays within the graph for `max_batch` frames.
        room = max(self._max_batch - len(self.waiting), (self._max_batch + 1) // 2)
        starved = [stream for stream in decoding if stream.starved]
        for stream in starved + [stream for stream in decoding if not stream.starved][room:]:
            stream.next_decode_eligible_step = self.current_step + 2  # Sits out one step and keeps its cache.
        # Prompts get the tokens that frames leave over, so that a long one stalls nobody.
        self.running = decoding + [stream for stream in ranked if stream.is_prefill_chunk]
        # vLLM resumes a preempted stream without asking whether it sits out.
        hidden = [stream for stream in self.waiting if stream.starved]
        if hidden:
            self.waiting.remove_requests(hidden)
        schedule = super().schedule(*args, **kwargs)
        for stream in hidden:
            self.waiting.add_request(stream)
        return schedule

    def _make_way(self, now: float) -> None:
        """vLLM preempts only for streams that are running. One that awaits text must not keep newcomers out."""
        needed = sum(stream.num_tokens // self.block_size + 1 for stream in self.waiting if not stream.starved)
        for stream in [stream for stream in self.running if stream.starved and not stream.num_in_flight_tokens]:
            if self.kv_cache_manager.block_pool.get_num_free_blocks() < needed:
                self.running.remove(stream)
                self._preempt_request(stream, now)
