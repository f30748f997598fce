"""A cache of shared arrays by byte size."""

import operator
from typing import Any, NamedTuple

import numpy
from numpy.typing import DTypeLike, NDArray

from . import _native
from ._arrays import Shape, array_in, bytes_of
from ._communicator import Communicator
from ._errors import MismatchError
from ._native import Collective


class CacheStats(NamedTuple):
    """The bytes of each buffer in a cache, and the requests that reused one and that made one."""

    sizes: list[int]
    hits: int
    misses: int


class Worker:
    """One rank, with shared buffers of up to `limit` bytes in all. All ranks make it together."""

    def __init__(
        self, world: Communicator, limit: int = 256 << 20, *, pinned: bool = False
    ) -> None:
        self.world = world
        self.node = world.split_by_node()
        with world._together(Collective.ALL_REDUCE):
            self._cache = _native.Cache(self.node._handle, operator.index(limit), pinned)
            bounds = numpy.array([limit, -limit], numpy.int64)
        # One maximum finds both the greatest limit and, negated, the least.
        most, least = abs(world.all_reduce(bounds, "max"))
        if most != least:
            raise MismatchError(f"the ranks' limits go from {least} to {most}, and must be equal")

    def shared(self, shape: Shape, dtype: DTypeLike = float, order: str = "C") -> NDArray[Any]:
        """Returns a shared array, which holds whatever its buffer last held.

        All ranks of the node must ask for as many bytes. The buffer goes back to the cache once
        the array and all its views are gone.
        """
        with self.node._together(Collective.ALL_REDUCE):
            memory = self._cache.take(bytes_of(shape, dtype, order))
        return array_in(memory, shape, dtype, order)

    def cache(self) -> CacheStats:
        """Returns what the cache holds, and how it has been used."""
        return CacheStats(**self._cache.stats())
