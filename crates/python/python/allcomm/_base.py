"""What every part of a communicator has: its ranks, and calls that tell the others of a mistake."""

import pickle
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias

from . import _native
from ._arrays import Array
from ._errors import Error, InvalidArgumentError

_MISTAKES = TypeError, ValueError, OverflowError, BufferError, AttributeError, pickle.PickleError

Place: TypeAlias = tuple[int, int, list[int], int]
"""A rank, the number of ranks, the ranks on its node, and the number of nodes."""


class Base:
    def __init__(self, handle: _native.Handle, place: Place | None = None) -> None:
        self._handle = handle
        self._halos = weakref.WeakSet[_native.Halo]()
        rank, size, node_ranks, node_count = place or handle.place()
        self.rank: int = rank
        self.size: int = size
        self.node_ranks: tuple[int, ...] = tuple(node_ranks)
        """The ranks on this rank's node."""
        self.local_rank: int = node_ranks.index(rank)
        """This rank's place among those."""
        self.node_count: int = node_count

    def _refuse(self, collective: str, mistake: Exception) -> NoReturn:
        """Raises, once the other ranks know that this one can't make its call."""
        try:
            self._handle.refuse(collective, describe(mistake))
        except Error as error:
            if isinstance(mistake, _MISTAKES) and not isinstance(mistake, Error):
                raise error.with_traceback(None) from None
        raise mistake

    @contextmanager
    def _together(self, collective: str) -> Iterator[None]:
        """For the checks before a collective, and that itself."""
        _native.take_has_entered()
        try:
            yield
        except Exception as mistake:
            # After that, it is the engine's error or one from a signal's handler.
            if _native.take_has_entered():
                raise
            self._refuse(collective, mistake)

    def _run(
        self,
        name: str,
        src: Array,
        dst: Array,
        op: str | None = None,
        root: int | None = None,
        starts: bool = False,
    ) -> Any:
        try:
            return _native.collective(self._handle, name, src, dst, op, root, starts)
        except Exception as mistake:
            if _native.take_has_entered():
                raise
            self._refuse(name, mistake)

    def _objects(self, name: str, value: object, root: int | None) -> list[Any]:
        with self._together(name):
            if root is None and name != "all_gather_value":
                raise TypeError("the root is None")
            parts = _native.counted(self._handle, name, pickle.dumps(value, -1), root)
        return [pickle.loads(part) for part in parts]

    @contextmanager
    def _alone(self, call: str) -> Iterator[None]:
        """For a call that the other ranks take no part in."""
        try:
            yield
        except _MISTAKES as mistake:
            if isinstance(mistake, Error):
                raise
            raise InvalidArgumentError(f"{call}: {describe(mistake)}") from None


def describe(mistake: BaseException) -> str:
    """Its message, with the notes that say which argument it is about."""
    return "; ".join([str(mistake) or type(mistake).__name__, *getattr(mistake, "__notes__", ())])
