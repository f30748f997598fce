"""Moving a distributed array from one decomposition to another."""

from collections.abc import Sequence
from typing import Any

from . import _exit, _native
from ._arrays import Array, empty_of
from ._block import Block
from ._communicator import Communicator
from ._native import Collective, Direction
from ._requests import Request


class Redistribution:
    """A plan for moving a global array from the blocks that the ranks have to those that they want.

    All ranks make it together, and each call of it is a collective. An array has its block's
    `shape` and order, or is flat. What several ranks want is copied to each. A cell that is wanted
    and that no rank has, or that two have, is an error on all ranks.

    With a `dtype` such as `(float, 3)` a cell is an array, whose axes are as in a `Halo`.
    """

    def __init__(self, world: Communicator, have: Block, want: Block, dtype: Any = float) -> None:
        with world._together(Collective.REDISTRIBUTION):
            if not isinstance(have, Block) or not isinstance(want, Block):
                raise TypeError("`have` and `want` must each be an allcomm.Block")
            self._plan = _native.Redistribution(world._handle, empty_of(dtype), have, want)
        self._world = world
        world._redistributions.add(self._plan)
        _exit.redistributions.add(self._plan)
        self.have: Block = have
        self.want: Block = want

    def forward(self, src: Array, dst: Array) -> None:
        """Copies the cells from the blocks that the ranks have to those that they want."""
        self.forward_many([src], [dst])

    def backward(self, src: Array, dst: Array) -> None:
        """The reverse of `forward`. It is an error if two ranks want one cell."""
        self.backward_many([src], [dst])

    def forward_many(self, sources: Sequence[Array], destinations: Sequence[Array]) -> None:
        """Moves several fields forward in one call, each from its source to its destination."""
        with self._world._together(Collective.FORWARD_REDISTRIBUTION):
            self._plan.run(Direction.FORWARD, list(sources), list(destinations))

    def backward_many(self, sources: Sequence[Array], destinations: Sequence[Array]) -> None:
        """Moves several fields backward in one call."""
        with self._world._together(Collective.BACKWARD_REDISTRIBUTION):
            self._plan.run(Direction.BACKWARD, list(sources), list(destinations))

    def start_forward(self, src: Array, dst: Array) -> Request:
        """Starts a `forward`."""
        return self.start_forward_many([src], [dst])

    def start_backward(self, src: Array, dst: Array) -> Request:
        """Starts a `backward`."""
        return self.start_backward_many([src], [dst])

    def start_forward_many(
        self, sources: Sequence[Array], destinations: Sequence[Array]
    ) -> Request:
        """Starts a `forward_many`."""
        with self._world._together(Collective.FORWARD_REDISTRIBUTION):
            return Request(self._plan.start(Direction.FORWARD, list(sources), list(destinations)))

    def start_backward_many(
        self, sources: Sequence[Array], destinations: Sequence[Array]
    ) -> Request:
        """Starts a `backward_many`."""
        with self._world._together(Collective.BACKWARD_REDISTRIBUTION):
            return Request(self._plan.start(Direction.BACKWARD, list(sources), list(destinations)))
