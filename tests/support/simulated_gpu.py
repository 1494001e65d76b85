"""A GPU's rules, on a CPU: so a tensor on the wrong device, or a fault in a CUDA graph, fails a test without one.

A tensor that is sent to "cuda" stays in the host's memory, but its storage is marked, and it gives "cuda:0" as its
device. A CUDA graph records PyTorch's calls, and replays them on the same tensors. It says nothing of streams, of
memory, or of the kernels themselves, whose references run in their place.
"""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode, wrap_torch_function
from torch.utils._pytree import tree_leaves

from omni_serve.kernels import grouped_conv, span_attention, support

GPU = torch.device("cuda", 0)
_WITHOUT_KERNELS = (7, 5)
"""A compute capability on which most of our kernels leave the work to their references."""
_ALWAYS_ON_A_GPU = {span_attention: "span_attention", grouped_conv: "grouped_conv_mish"}
"""The flows' kernels, which run on any GPU. Their references read on the host, so each must count as one call."""
_FOLLOW_THE_FIRST = {"_has_compatible_shallow_copy_type", "__set__", "expand_as", "tensor_split", "padded_attention"}
"""These take other arguments from any device."""
_HOST_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}
_captured_calls = ContextVar("captured_calls", default=None)


class GpuRuleError(RuntimeError):
    """A real GPU would have raised too."""


def _is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _refuse_in_capture(what):
    if _captured_calls.get() is not None:
        raise GpuRuleError(f"A CUDA graph cannot capture {what}.")


def _launch(call, inputs, on_gpu):
    """Returns the result of `call`, whose new tensors are then on that device."""
    result = call()
    given = {tensor.untyped_storage() for tensor in inputs}
    outputs = {index: new for index, new in enumerate(_tensors(result)) if new.untyped_storage() not in given}
    for tensor in outputs.values():
        tensor.untyped_storage().is_on_gpu = on_gpu
    if on_gpu and (calls := _captured_calls.get()) is not None:
        calls.append((call, outputs))
    return result


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (GPU if _is_on_gpu(args[0]) else args[0].device, args[0].dtype)
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    on_gpu = _is_on_gpu(tensor) if device is None else _is_gpu(device)
    if moves := on_gpu != _is_on_gpu(tensor):
        _refuse_in_capture("a copy between the host and the GPU")
    call = partial(tensor.to, None if on_gpu else device, dtype, copy=copy or moves, memory_format=memory_format)
    return _launch(call, [tensor], on_gpu)


def _check_devices(name, args, inputs):
    """Of a call that has a tensor on the GPU. A scalar on the host goes with any device, and so does an index."""
    first = inputs[0]
    on_host = [tensor for tensor in inputs if not _is_on_gpu(tensor)]
    if name in _HOST_READS:
        _refuse_in_capture(f"{name}, which the host waits for")
    if name in ("numpy", "__array__"):
        raise GpuRuleError("NumPy cannot read a tensor on the GPU.")
    if name == "copy_":
        is_mixed = False
        if on_host:
            _refuse_in_capture("a copy between the host and the GPU")
    elif name in ("__getitem__", "__setitem__"):
        indices = _tensors(args[1])
        is_mixed = not _is_on_gpu(first) and any(index.dim() and _is_on_gpu(index) for index in indices)
        if on_host or (name == "__getitem__" and any(index.dtype == torch.bool for index in indices)):
            _refuse_in_capture("indexing from the host, or by a mask")
    elif name in ("cat", "concat", "stack"):
        is_mixed = bool(on_host)
    else:
        is_in_place = name.endswith("_") and not name.endswith("__")
        is_mixed = any(tensor.dim() for tensor in on_host) or (is_in_place and not _is_on_gpu(first))
    if is_mixed:
        shapes = ", ".join(f"{list(one.shape)} on the {'GPU' if _is_on_gpu(one) else 'CPU'}" for one in inputs)
        raise GpuRuleError(f"{name} got {shapes}.")


class _Placement(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__name__.removesuffix(".default")
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cuda") and _is_on_gpu(args[0]):
            return GPU if func.__self__.__name__ == "device" else True
        if name in ("__get__", "device", "_parse_to"):
            return func(*args, **kwargs)
        if name in ("to", "type_as"):
            return _to(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return _to(args[0], name)
        if name == "pin_memory":
            return args[0]
        if name in ("tensor", "as_tensor") and _is_gpu(kwargs.get("device") or "cpu"):
            return _to(func(*args, **kwargs | {"device": "cpu"}), GPU)

        inputs = _tensors(args, kwargs)
        if kwargs.get("device") is not None:
            if on_gpu := _is_gpu(kwargs["device"]):
                kwargs["device"] = "cpu"
        elif name in _FOLLOW_THE_FIRST or name.startswith("new_"):
            on_gpu = _is_on_gpu(inputs[0])
        elif on_gpu := any(map(_is_on_gpu, inputs)):
            _check_devices(name, args, inputs)
        if on_gpu and name == "new_tensor":
            _refuse_in_capture("a copy between the host and the GPU")
        if on_gpu and kwargs.get("generator") is not None:
            raise GpuRuleError(f"{name} on the GPU got a generator of the CPU.")
        return _launch(partial(func, *args, **kwargs), inputs, on_gpu)


class _Graph:
    def __init__(self):
        self._calls = []

    @contextmanager
    def capture(self, *_, **__):
        """Unlike a real capture, it also runs the calls."""
        token = _captured_calls.set(self._calls)
        try:
            yield
        finally:
            _captured_calls.reset(token)

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for call, outputs in self._calls:
                results = _tensors(call())
                for index, output in outputs.items():
                    output.copy_(results[index])


@contextmanager
def simulated_gpu():
    """It also holds in the threads that start within it."""

    def run_thread(thread, run=threading.Thread.run):
        with _Placement():
            run(thread)

    unchecked = ("Stream", "Event", "current_stream", "set_stream", "graph_pool_handle", "current_blas_handle")
    cuda = dict.fromkeys(unchecked, mock.DEFAULT) | {
        "stream": nullcontext,
        "CUDAGraph": _Graph,
        "graph": _Graph.capture,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, get_device_capability=lambda *_: _WITHOUT_KERNELS, **cuda))
        for module, name in _ALWAYS_ON_A_GPU.items():
            reference = wrap_torch_function(_tensors)(getattr(module, f"{name}_ref"))
            stack.enter_context(mock.patch.object(module, f"{name}_kernel", reference))
        support.capability.cache_clear()  # The machine may have a real GPU too.
        stack.callback(support.capability.cache_clear)
        stack.enter_context(mock.patch.object(threading.Thread, "run", run_thread))
        stack.enter_context(_Placement())
        yield
