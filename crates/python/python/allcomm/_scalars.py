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


def array_of(value: Any) -> numpy.ndarray[Any, Any]:
    """A number as an array of one element. A masked one stays masked, and so is refused."""
    if isinstance(value, int) and not -_INTEGER_LIMIT // 2 <= value < _INTEGER_LIMIT:
        raise OverflowError("the integer has more than 64 bits; use all_gather_object")
    array: numpy.ndarray[Any, Any] = numpy.asanyarray(value)
    return array.reshape(1)


def reduce(world: Base, name: str, value: Any, op: str) -> Any:
    """The all-reduce, the scan or the exclusive scan of one number, as its `name` says."""
    try:
        src = array_of(value)
        is_integer = src.dtype.kind in "iu" and type(src) is numpy.ndarray
        if is_integer and op != "sum":
            op = _native.operator_name(op)
    except Exception as mistake:
        world._refuse(name, mistake)
    if is_integer and op == "sum":
        return _sum(world, name, src.item())
    if is_integer and op == "prod":
        return _product(world, name, src.item())
    dst = numpy.empty_like(src)
    world._run(name, src, dst, op)
    return dst.item()


def _sum(world: Base, name: str, value: int) -> int:
    src = numpy.array((value >> _HALF_BITS, value & _LOW_HALF), numpy.int64)
    dst = numpy.empty_like(src)
    world._run(name, src, dst, "sum")
    high, low = dst.tolist()
    return int((high << _HALF_BITS) + low)


def _product(world: Base, name: str, value: int) -> int:
    """A product grows with the number of ranks, so it has no fixed size to be reduced in."""
    world._handle.agree_on(name, "operator=prod of integers")
    factors = world._objects("all_gather_value", value, None)
    count = {"all_reduce": world.size, "scan": world.rank + 1, "exclusive_scan": world.rank}[name]
    return int(math.prod(factors[:count]))
