"""A communicator's collectives."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy

from . import _native, _scalars
from ._arrays import Array
from ._base import Base
from ._requests import Request

A = TypeVar("A")
T = TypeVar("T")
Number = TypeVar("Number", bool, int, float, complex)
Real = TypeVar("Real", int, float)
Counts = Sequence[int] | numpy.ndarray[Any, Any]


class Collectives(Base):
    """All ranks make the same calls in the same order. A mistake on one raises on all.

    An operator is "sum", "prod", "min", "max", "avg", "bitand", "bitor" or "bitxor". An array with
    a part for each rank has them one after another, in C order. A call returns its destination.

    One thread makes a communicator's collectives: see `claim`.
    """

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        _native.barrier(self._handle, False)

    def all_reduce(self, array: A, op: str = "sum", *, out: A | None = None) -> A:
        """Combines all ranks' arrays, in place or into `out`."""
        if out is None:
            self._run("all_reduce", None, array, op)
            return array
        self._run("all_reduce", array, out, op)
        return out

    def all_reduce_many(self, arrays: Sequence[Array], op: str = "sum") -> None:
        """An all-reduce of each array, in place, for the cost of one call."""
        with self._together("all_reduce_many"):
            _native.many(self._handle, list(arrays), op)

    def reduce(self, array: A, op: str = "sum", root: int = 0, *, out: A | None = None) -> A | None:
        """Combines all ranks' arrays on the root, in place or into `out`. The others get `None`."""
        if self.rank != root:
            self._run("reduce", array, None, op, root)
            return None
        self._run("reduce", None if out is None else array, array if out is None else out, op, root)
        return array if out is None else out

    def broadcast(self, array: A, root: int = 0) -> A:
        """Copies the root's array into the others'."""
        self._run("broadcast", None, array, None, root)
        return array

    def all_gather(self, array: Array, out: A) -> A:
        """Gives every rank all ranks' arrays. `array` may be this rank's part of `out`."""
        self._run("all_gather", array, out)
        return out

    def gather(self, array: Array, out: A | None = None, root: int = 0) -> A | None:
        """Gives the root all ranks' arrays. The others need no `out`, and get `None`."""
        out = out if self.rank == root else None
        self._run("gather", array, out, None, root)
        return out

    def scatter(self, array: Array | None, out: A, root: int = 0) -> A:
        """Gives each rank its part of the root's array. The others need no `array`."""
        self._run("scatter", array if self.rank == root else None, out, None, root)
        return out

    def reduce_scatter(self, array: Array, out: A, op: str = "sum") -> A:
        """Combines all ranks' arrays, and gives each rank its part of the result."""
        self._run("reduce_scatter", array, out, op)
        return out

    def all_to_all(self, array: Array, out: A) -> A:
        """Gives each rank its part of every rank's array."""
        self._run("all_to_all", array, out)
        return out

    def scan(self, array: Array, out: A, op: str = "sum") -> A:
        """Combines the arrays of the ranks up to this one."""
        self._run("scan", array, out, op)
        return out

    def exclusive_scan(self, array: Array, out: A, op: str = "sum") -> A:
        """Combines those of the ranks before this one. Rank 0 gets the operator's identity."""
        self._run("exclusive_scan", array, out, op)
        return out

    def all_reduce_scalar(self, value: Number, op: str = "sum") -> Number:
        """Combines one number of each rank's. All pass the same type: 0 is not 0.0.

        Each integer has at most 64 bits, and their sum or product as many as it needs.
        """
        result: Number = _scalars.reduce(self, "all_reduce", value, op)
        return result

    def scan_scalar(self, value: Number, op: str = "sum") -> Number:
        """A scan of one number."""
        result: Number = _scalars.reduce(self, "scan", value, op)
        return result

    def exclusive_scan_scalar(self, value: Number, op: str = "sum") -> Number:
        """An exclusive scan of one number: with counts, where this rank's items start."""
        result: Number = _scalars.reduce(self, "exclusive_scan", value, op)
        return result

    def max_with_rank(self, value: Real) -> tuple[Real, int]:
        """The greatest of the ranks' numbers, and the lowest rank that has it."""
        return _scalars.with_rank(self, "max", value)

    def min_with_rank(self, value: Real) -> tuple[Real, int]:
        """The least of the ranks' numbers, and the lowest rank that has it."""
        return _scalars.with_rank(self, "min", value)

    def exact_sum(self, array: Array) -> float:
        """The sum of all ranks' float64 elements, rounded once, whatever the number of ranks."""
        with self._together("exact_sum"):
            return _native.exact(self._handle, array, None)

    def exact_dot(self, x: Array, y: Array) -> float:
        """The same for the products of two arrays' elements."""
        with self._together("exact_dot"):
            if y is None:
                raise TypeError("y is None")
            return _native.exact(self._handle, x, y)

    def _varying(
        self, name: str, arrays: list[Array], counts: list[Counts | None], root: int | None = None
    ) -> None:
        with self._together(name):
            lists = [None if each is None else list(each) for each in counts]
            _native.varying(self._handle, name, arrays, lists, root)

    def all_gather_varying(self, array: Array, out: A, counts: Counts) -> A:
        """An all-gather in which rank `r` has `counts[r]` elements."""
        self._varying("all_gather_varying", [array, out], [None, counts])
        return out

    def gather_varying(
        self, array: Array, out: A | None = None, counts: Counts | None = None, root: int = 0
    ) -> A | None:
        """A gather in which rank `r` has `counts[r]` elements. Only the root needs those."""
        out, counts = (out, counts) if self.rank == root else (None, None)
        self._varying("gather_varying", [array, out], [None, counts], root)
        return out

    def scatter_varying(
        self, array: Array | None, out: A, counts: Counts | None = None, root: int = 0
    ) -> A:
        """A scatter in which rank `r` gets `counts[r]` elements. Only the root needs those."""
        array, counts = (array, counts) if self.rank == root else (None, None)
        self._varying("scatter_varying", [array, out], [counts, None], root)
        return out

    def all_to_all_varying(
        self, array: Array, out: A, send_counts: Counts, receive_counts: Counts
    ) -> A:
        """An all-to-all with so many elements to and from each rank."""
        self._varying("all_to_all_varying", [array, out], [send_counts, receive_counts])
        return out

    def broadcast_object(self, value: T | None, root: int = 0) -> T:
        """A copy of the root's value, which can be anything that pickles."""
        [copy] = self._objects("broadcast_value", value if self.rank == root else None, root)
        return copy  # type: ignore[no-any-return]

    def gather_object(self, value: T, root: int = 0) -> list[T] | None:
        """All ranks' values on the root, and `None` elsewhere."""
        return self._objects("gather_value", value, root) or None

    def all_gather_object(self, value: T) -> list[T]:
        """All ranks' values."""
        return self._objects("all_gather_value", value, None)

    def start_barrier(self) -> Request:
        """Starts a barrier. Started collectives run in order, on a thread."""
        operation = _native.barrier(self._handle, True)
        assert operation
        return Request(operation)

    def start_all_reduce(self, array: Array, op: str = "sum", *, out: Array = None) -> Request:
        """Starts an all-reduce."""
        src, dst = (None, array) if out is None else (array, out)
        return Request(self._run("all_reduce", src, dst, op, None, True))

    def start_broadcast(self, array: Array, root: int = 0) -> Request:
        """Starts a broadcast."""
        return Request(self._run("broadcast", None, array, None, root, True))

    def start_all_gather(self, array: Array, out: Array) -> Request:
        """Starts an all-gather."""
        return Request(self._run("all_gather", array, out, None, None, True))

    def start_reduce_scatter(self, array: Array, out: Array, op: str = "sum") -> Request:
        """Starts a reduce-scatter."""
        return Request(self._run("reduce_scatter", array, out, op, None, True))

    def start_all_to_all(self, array: Array, out: Array) -> Request:
        """Starts an all-to-all."""
        return Request(self._run("all_to_all", array, out, None, None, True))
