"""Long lists of ids, ranks and offsets, as the native module takes them."""

import array
import operator
from collections.abc import Iterable
from typing import SupportsIndex, TypeAlias

import numpy

Integers: TypeAlias = Iterable[SupportsIndex]
"""Integers from 0 to 2**64 - 1. A NumPy array of them is the quickest."""

NUMBER_SIZE = 8


def as_bytes(what: str, integers: Integers) -> bytes:
    """Returns the `integers` as `uint64`. No float passes, since it may have been rounded."""
    if type(integers) is numpy.ndarray and integers.dtype.kind in "iu":
        if integers.ndim != 1:
            raise ValueError(f"{what} has {integers.ndim} axes, and must have one")
        if integers.size and integers.min() < 0:
            raise ValueError(f"{what} has {integers.min()}, which is negative")
        return integers.astype(numpy.uint64, copy=False).tobytes()
    try:
        return array.array("Q", map(operator.index, integers)).tobytes()
    except (TypeError, OverflowError) as mistake:
        raise ValueError(f"{what} must be integers from 0 to 2**64 - 1: {mistake}") from None
