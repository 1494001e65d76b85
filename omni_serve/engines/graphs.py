"""Running a function on a device without waiting for it: CUDA graphs, and copies in both directions."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from omni_serve.kernels.compiling import compiled_together


def nvtx_range(name: str) -> AbstractContextManager[Any]:
    """Labels a span of host time for Nsight Systems. A build of torch without CUDA has no NVTX."""
    return torch.cuda.nvtx.range(name) if torch.version.cuda else nullcontext()


def batch_sizes(largest: int) -> list[int]:
    """The batch sizes to capture CUDA graphs for. Large ones lie closer in ratio, since padding costs more there."""
    sizes = [1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 512, 64), *range(512, largest, 128)]
    return [size for size in sizes if size < largest] + [largest]


def side_stream(device: str) -> Callable[[], AbstractContextManager[Any]]:
    """Makes a CUDA stream. Work started inside `with result():` runs on it, beside the default stream's."""
    return partial(torch.cuda.stream, torch.cuda.Stream()) if device == "cuda" else nullcontext


def upload(array: NDArray[Any], target: torch.Tensor) -> torch.Tensor:
    """Start copying an array into the first rows of `target`, and return those rows."""
    source = torch.from_numpy(array)
    return target[: len(array)].copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Start copying an array into a new tensor on a GPU. On a CPU, the tensor shares the array's memory."""
    source = torch.from_numpy(array)
    return source.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else source


class Download:
    """An asynchronous copy of a tensor to the host. `result` waits for it, and `done` does not.

    NumPy has no bfloat16, so such a tensor arrives in float32.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True)
        self._arrived = None
        if tensor.is_cuda:
            self._arrived = torch.cuda.Event()
            self._arrived.record()

    def done(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def result(self) -> NDArray[Any]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return (self._host.float() if self._host.dtype == torch.bfloat16 else self._host).numpy()


def compile_kernels(
    work: Callable[[], object], pool: Any = None, stream: torch.cuda.Stream | None = None
) -> torch.cuda.CUDAGraph:
    """Compile the Triton kernels that `work` launches, in parallel on all cores, without running any of them.

    It does so by capturing `work` in a CUDA graph. That graph is incomplete, and must never be replayed.
    """
    torch.cuda.current_blas_handle()  # cuBLAS cannot create its handle during a capture.
    graph = torch.cuda.CUDAGraph()
    with compiled_together(), torch.cuda.graph(graph, pool, stream, capture_error_mode="relaxed"):
        work()
    return graph


def _as_tensor(argument: torch.Tensor | NDArray[Any]) -> torch.Tensor:
    return argument if isinstance(argument, torch.Tensor) else torch.from_numpy(argument.copy())


class CudaGraphRunner:
    """A function of tensors that share their first dimension, captured once for each batch size.

    On the CPU it is simply called. `padding` holds, for each argument, a row that is harmless to run.
    Runners that never run at once can share their working memory. A call to either then spoils the other's result.
    """

    def __init__(
        self,
        function: Callable[..., torch.Tensor],
        padding: Sequence[torch.Tensor],
        largest: int,
        shares_memory_with: "CudaGraphRunner | None" = None,
        sizes: Sequence[int] = (),
    ) -> None:
        """`sizes`, which rise to `largest`, replace the usual `batch_sizes`."""
        self._function = function
        self._inputs = [row.expand(largest, *row.shape).clone() for row in padding]
        self._sizes = list(sizes or batch_sizes(largest)) if padding[0].is_cuda else []
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        if self._sizes:
            self._host_padding = [x.cpu().numpy() if x.dtype != torch.bfloat16 else None for x in self._inputs]
            # Graphs captured on one stream share cuBLAS's workspace, and unrelated runners may replay at once.
            self._pool: Any = shares_memory_with._pool if shares_memory_with else torch.cuda.graph_pool_handle()
            self._stream: torch.cuda.Stream = shares_memory_with._stream if shares_memory_with else torch.cuda.Stream()
            self._capture(self._pool, self._stream)

    def __call__(self, *arguments: torch.Tensor | NDArray[Any], times: int = 1) -> torch.Tensor:
        """The result is valid until the next call.

        Arrays are padded to the graph's size with `padding`, and tensors with the rows that earlier calls left.
        The function gets copies of the arguments. One that updates them in place can be run on them several `times`.
        """
        rows = len(arguments[0])
        if not self._sizes:
            pairs = zip(arguments, self._inputs, strict=True)
            inputs = [target[:rows].copy_(_as_tensor(argument)) for argument, target in pairs]
            for _ in range(times - 1):
                self._function(*inputs)
            return self._function(*inputs)
        size = self._sizes[bisect_left(self._sizes, rows)]
        for argument, target, padding in zip(arguments, self._inputs, self._host_padding, strict=True):
            if isinstance(argument, torch.Tensor):
                target[:rows].copy_(argument)
            else:
                assert padding is not None
                upload(np.concatenate([argument, padding[rows:size]], dtype=padding.dtype), target)
        graph, output = self._graphs[size]
        for _ in range(times):
            graph.replay()
        return output[:rows]

    def _capture(self, pool: Any, stream: torch.cuda.Stream) -> None:
        # Largest first, so that the smaller graphs reuse its memory.
        batches = {size: [x[:size] for x in self._inputs] for size in reversed(self._sizes)}

        def run_all() -> None:
            for inputs in batches.values():
                self._function(*inputs)

        # Held until the real graphs exist, because a memory pool is freed with the last graph that uses it.
        _pool_holder = compile_kernels(run_all, pool, stream)
        for size, inputs in batches.items():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream):
                output = self._function(*inputs)
            self._graphs[size] = graph, output
            # Pay now for what is slow the first time: uploading the graph, and pinning memory for its output.
            graph.replay()
            Download(output).result()
