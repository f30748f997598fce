"""What DLPack doesn't say about an array: its stream, and whether it may be written."""

import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy

Array: TypeAlias = Any
"""Anything with the buffer protocol or DLPack."""

Shape: TypeAlias = int | Sequence[int]

_CUDA = 2
_DEFAULT_STREAM = 1
_NO_WAIT = -1


def export(array: Array) -> tuple[object, int | None, bool, bool]:
    """A capsule, the stream if it is known, whether it is read-only, and whether it holds bools."""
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
        is_bool = array.dtype is torch.bool
        capsule = torch._C._to_dlpack(array.view(torch.uint8) if is_bool else array)
        return capsule, stream, False, is_bool
    is_bool = str(getattr(array, "dtype", "")) == "bool"
    # JAX's capsules don't say that its arrays never change.
    is_read_only = type(array).__module__.startswith("jax")
    if is_bool:
        array = array.view("uint8")
    if cupy and isinstance(array, cupy.ndarray):
        stream = cupy.cuda.get_current_stream(array.device.id).ptr
        return array.__dlpack__(stream=_NO_WAIT), stream, False, is_bool
    options = {"stream": _DEFAULT_STREAM} if array.__dlpack_device__()[0] == _CUDA else {}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # The standard's way to find a producer from before versions.
        capsule = array.__dlpack__(**options)
    return capsule, None, is_read_only, is_bool


def refuse_hidden_fields(array: Array) -> None:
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
