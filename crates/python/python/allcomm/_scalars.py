"""Reductions of one number. Python's integers never wrap, so nor do their sums and products."""

import math
from typing import Any

import numpy

from . import _native
from ._base import Base

# An integer is summed in two halves, each in 64 bits. That leaves room for 2**31 ranks.
_HALF_BITS = 32
_LOW_HALF = (1 << _HALF_BITS) - 1
_INTEGER_LIMIT = 1 << 2 * _HALF_BITS

# Added to the negative part of an integer, it gives an unsigned one.
_BIAS = _INTEGER_LIMIT // 2


def array_of(value: Any) -> numpy.ndarray[Any, Any]:
    """A number as an array of one element. A masked one stays masked, and so is refused."""
    if isinstance(value, int) and not -_INTEGER_LIMIT // 2 <= value < _INTEGER_LIMIT:
        raise OverflowError("the integer has more than 64 bits; use all_gather_object")
    array: numpy.ndarray[Any, Any] = numpy.asanyarray(value)
    return array.reshape(1)


def _is_integer(array: numpy.ndarray[Any, Any]) -> bool:
    return array.dtype.kind in "iu" and type(array) is numpy.ndarray


def reduce(world: Base, name: str, value: Any, op: str) -> Any:
    """The all-reduce, the scan or the exclusive scan of one number, as its `name` says."""
    try:
        src = array_of(value)
        is_integer = _is_integer(src)
        if is_integer and op != "sum":
            op = _native.operator_name(op)
    except Exception as mistake:
        world._refuse(name, mistake)
    if not is_integer:
        return _run(world, name, src, op).item()
    # An integer travels in two words, which must not be paired with another rank's array.
    world._handle.agree_on(name, f"operator={op} of one integer")
    if op == "prod":
        return _product(world, name, src.item())
    if op in ("min", "max"):
        result = _from_signed_parts(_run(world, name, _signed_parts(src.item()), op))
    else:
        result = _in_halves(world, name, src.item(), op)
    if name == "exclusive_scan" and world.rank == 0:
        return _identity(op, src.dtype)
    return result


def with_rank(world: Base, op: str, value: Any) -> tuple[Any, int]:
    """The "max" or the "min" of one number, and the lowest rank that has it."""
    with world._together(f"{op}_with_rank"):
        src = array_of(value)
        is_integer = _is_integer(src)
        if is_integer:
            src = _signed_parts(src.item())
        dst = numpy.empty_like(src)
        ranks = _native.with_rank(world._handle, op, src, dst)
    if not is_integer:
        return dst.item(), ranks[0]
    result = _from_signed_parts(dst)
    by_positive_part, by_negative_part = ranks
    # The ranks tie in one part, and then the other decides.
    positive_part_decides = result > 0 if op == "max" else result >= 0
    return result, by_positive_part if positive_part_decides else by_negative_part


def _run(world: Base, name: str, src: numpy.ndarray[Any, Any], op: str) -> numpy.ndarray[Any, Any]:
    dst = numpy.empty_like(src)
    world._run(name, src, dst, op)
    return dst


def _signed_parts(value: int) -> numpy.ndarray[Any, Any]:
    """Its positive and its negative part. Neither falls as the value rises."""
    return numpy.array((max(value, 0), min(value, 0) + _BIAS), numpy.uint64)


def _from_signed_parts(parts: numpy.ndarray[Any, Any]) -> int:
    positive, negative = parts.tolist()
    return int(positive + negative - _BIAS)


def _in_halves(world: Base, name: str, value: int, op: str) -> int:
    """A sum, or a bitwise operator. The engine refuses an average of integers."""
    src = numpy.array((value >> _HALF_BITS, value & _LOW_HALF), numpy.int64)
    high, low = _run(world, name, src, op).tolist()
    return int((high << _HALF_BITS) + low)


def _identity(op: str, dtype: numpy.dtype[Any]) -> int:
    limits = numpy.iinfo(dtype)
    all_ones = -1 if limits.min else limits.max
    return int({"min": limits.max, "max": limits.min, "bitand": all_ones}.get(op, 0))


def _product(world: Base, name: str, value: int) -> int:
    """A product grows with the number of ranks, so it has no fixed size to be reduced in."""
    factors = world._objects("all_gather_value", value, None)
    count = {"all_reduce": world.size, "scan": world.rank + 1, "exclusive_scan": world.rank}[name]
    return int(math.prod(factors[:count]))
