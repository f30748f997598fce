"""What DLPack doesn't say about an array: its stream, its exact type, whether it is writable."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy

from . import _nccl

Array: TypeAlias = Any
"""Anything with the buffer protocol or DLPack."""

Shape: TypeAlias = int | Sequence[int]

_CUDA = 2
_DEFAULT_STREAM = 1
_NO_WAIT = -1

# The value of `isbuiltin` for a type that an extension defines.
_USER_DEFINED = 2


def export(array: Array) -> tuple[object, int | None, bool, str | None]:
    """A capsule, the stream if it is known, whether it is read-only, and its true type.

    The last is the name of a type of one byte that the capsule passes off as `uint8`, or `None`.
    """
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        if type(array) is not torch.Tensor and not torch._C._has_storage(array):
            raise TypeError(f"a {type(array).__name__} has no memory of its own")
        if array.storage_offset() and array.numel() and not array.untyped_storage().nbytes():
            raise ValueError("the tensor's storage has been freed")
        if array.is_conj() or array.is_neg():
            raise ValueError("the tensor is a lazy conjugate or negation; resolve it first")
        # The public ways to both take several times as long as a short collective.
        stream = torch._C._cuda_getCurrentRawStream(array.get_device()) if array.is_cuda else None
        true_type = _torch_byte_type(array.dtype)
        capsule = torch._C._to_dlpack(array.view(torch.uint8) if true_type else array)
        return capsule, stream, False, true_type
    true_type = "bool" if str(getattr(array, "dtype", "")) == "bool" else None
    # JAX's capsules don't say that its arrays never change.
    is_read_only = type(array).__module__.startswith("jax")
    if true_type:
        array = array.view("uint8")
    if cupy and isinstance(array, cupy.ndarray):
        _nccl.load()
        stream = cupy.cuda.get_current_stream(array.device.id).ptr
        return array.__dlpack__(stream=_NO_WAIT), stream, False, true_type
    options = {}
    if array.__dlpack_device__()[0] == _CUDA:
        _nccl.load()
        options["stream"] = _DEFAULT_STREAM
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # The standard's way to find a producer from before versions.
        capsule = array.__dlpack__(**options)
    return capsule, None, is_read_only, true_type


@functools.cache
def _torch_byte_type(dtype: Any) -> str | None:
    """The name of a type of PyTorch's that is `bool` or one of the 8-bit floats."""
    name = str(dtype).removeprefix("torch.")
    return name if name == "bool" or (dtype.itemsize == 1 and dtype.is_floating_point) else None


def name_of_element(array: Array, buffer_format: str) -> str:
    """A name for an array's type that is not a number, which only an equal type has.

    The buffer's format won't do for a type that NumPy knows: its spelling depends on how well the
    array is aligned.
    """
    _refuse_hidden_fields(array)
    try:
        dtype = numpy.asarray(array).dtype
    except (ValueError, NotImplementedError, RuntimeError):
        return buffer_format
    return _spelled(dtype)


@functools.lru_cache(256)
def _spelled(dtype: numpy.dtype[Any]) -> str:
    """A type with its size and byte order, and the names and offsets of its fields."""
    if dtype.subdtype:
        base, shape = dtype.subdtype
        return f"{_spelled(base)}{list(shape)}"
    if dtype.names is None or dtype.fields is None:
        is_users_own = dtype.isbuiltin == _USER_DEFINED
        return dtype.name if is_users_own else dtype.str
    fields = [(name, *dtype.fields[name][:2]) for name in dtype.names]
    listed = ",".join(f"{name!r}{_spelled(kind)}@{offset}" for name, kind, offset in fields)
    return f"{{{listed}}}{dtype.itemsize}"


def _refuse_hidden_fields(array: Array) -> None:
    """Elements travel whole, so a view of some fields would overwrite the others."""
    if isinstance(array, numpy.ndarray) and isinstance(base := array.base, numpy.ndarray):
        ours, theirs = array.dtype, base.dtype
        is_narrower = ours.names and set(theirs.names or ()) > set(ours.names)
        if theirs.hasobject or (is_narrower and ours.itemsize == theirs.itemsize):
            raise ValueError(
                "the array is a view that hides some of its base's fields; pass a copy"
            )


def empty_of(dtype: Any) -> Array:
    """An array with no elements, of a type of NumPy's or PyTorch's."""
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        return torch.empty(0, dtype=dtype, device="cpu")
    return numpy.empty(0, dtype)


def bytes_of(shape: Shape, dtype: Any, order: str) -> int:
    """Those of a new array, which must be one that NumPy can make and other ranks can read."""
    if numpy.dtype(dtype).hasobject:
        raise TypeError("an array of Python objects can't be shared")
    nothing = numpy.empty((), dtype, "F" if is_fortran(order) else "C")
    return math.prod(numpy.broadcast_to(nothing, shape).shape) * nothing.itemsize


def array_in(memory: Any, shape: Shape, dtype: Any, order: str) -> numpy.ndarray[Any, Any]:
    return numpy.ndarray(shape, dtype, memory, order="F" if is_fortran(order) else "C")


def is_fortran(order: str) -> bool:
    return choice("order", order, ("C", "F")) == "F"


def choice(what: str, text: str, choices: Sequence[str]) -> str:
    """The one of the `choices` that `text` is, whatever its case and spaces."""
    for known in choices:
        if str(text).strip().lower() == known.lower():
            return known
    raise ValueError(f"the {what} is {text!r}, and must be one of {', '.join(choices)}")
