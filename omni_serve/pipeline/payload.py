"""What crosses between stages.

A Payload is checked when it is made, not when it is serialised, so a value that could not cross a
process boundary unchanged is refused inside one process too.
"""

import sys
from typing import Any, Self

import msgspec
import numpy as np

# MessagePack extension codes
_NUMPY = 1
_TORCH = 2
_INTEGERS = range(-(2**63), 2**64)
_ALWAYS_VALID = frozenset({type(None), bool, float, bytes})
_PLAIN = _ALWAYS_VALID | {int, str, list, dict}
_MAX_DEPTH = 32
_tensor_decoder = msgspec.msgpack.Decoder(tuple[str, list[int], bytearray])


class PayloadError(TypeError):
    """A value would not arrive as it left."""


class Payload(msgspec.Struct, frozen=True, array_like=True, eq=False):
    """NumPy or torch tensors, plus scalars, strings, bytes, lists and nested maps.

    Inside a process it travels by reference, so neither side may change it after the send.
    A torch tensor that crosses a process boundary arrives on the CPU.
    """

    tensors: dict[str, Any] = {}
    info: dict[str, Any] = {}
    schema: str = ""
    """The name of the PayloadSchema that it was packed from, if any."""

    def __post_init__(self) -> None:
        for key, tensor in self.tensors.items():
            _check_key(key, "tensors")
            if not _is_tensor(tensor):
                raise PayloadError(f"tensors.{key}: this {type(tensor).__name__} is not a dense numeric tensor")
        if self.info or type(self.info) is not dict:
            _check_value(self.info, "info", 0)


class PayloadSchema(msgspec.Struct, frozen=True, eq=False):
    """Base of the typed struct in which a model declares what its Payload holds."""

    def pack(self) -> Payload:
        tensors = {}
        info = {}
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if type(value) not in _PLAIN and _is_tensor(value):
                tensors[name] = value
            else:
                info[name] = value
        return Payload(tensors, info, type(self).__name__)

    @classmethod
    def matches(cls, payload: Payload) -> bool:
        """Whether it was packed from this schema. For a receiver that can get several kinds."""
        return payload.schema == cls.__name__

    @classmethod
    def unpack(cls, payload: Payload) -> Self:
        return cls(**payload.tensors, **payload.info)


def encode_tensor(tensor: Any) -> msgspec.msgpack.Ext:
    if isinstance(tensor, np.ndarray):
        code = _NUMPY
        dtype = tensor.dtype.str
        flat = tensor.ravel().view(np.uint8)
    else:
        torch = sys.modules["torch"]
        dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
        code = _TORCH
        dtype = str(tensor.dtype).removeprefix("torch.")
        flat = dense.view(torch.uint8).numpy()
    return msgspec.msgpack.Ext(code, msgspec.msgpack.encode((dtype, tuple(tensor.shape), flat.data)))


def decode_tensor(code: int, data: memoryview) -> Any:
    dtype, shape, buffer = _tensor_decoder.decode(data)
    if code == _NUMPY:
        return np.ndarray(shape, dtype, buffer)
    import torch  # Only a process that is sent torch tensors pays for the import.

    if not buffer:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.frombuffer(buffer, dtype=getattr(torch, dtype)).reshape(shape)


def _is_tensor(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc"
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.Tensor and value.layout == torch.strided


def _check_key(key: object, path: str) -> None:
    if type(key) is not str:
        raise PayloadError(f"{path}: the key {key!r} is not a string")
    if not key.isascii():
        _check_value(key, path, 0)


def _check_value(value: object, path: str, depth: int) -> None:
    # Exact types: a subclass (an enum, a NumPy float) would arrive as its base class.
    if type(value) in _ALWAYS_VALID:
        return
    if type(value) is int:
        if value not in _INTEGERS:
            raise PayloadError(f"{path}: the integer does not fit in 64 bits")
    elif type(value) is str:
        try:
            value.encode()
        except UnicodeEncodeError:
            raise PayloadError(f"{path}: {value!a} is not valid Unicode") from None
    elif depth > _MAX_DEPTH:
        raise PayloadError(f"{path}: nested more than {_MAX_DEPTH} deep")
    elif type(value) is list:
        for index, item in enumerate(value):
            _check_value(item, f"{path}[{index}]", depth + 1)
    elif type(value) is dict:
        for key, item in value.items():
            _check_key(key, path)
            if type(item) not in _ALWAYS_VALID:
                _check_value(item, f"{path}.{key}", depth + 1)
    else:
        raise PayloadError(f"{path}: a {type(value).__name__} would not arrive as one")
