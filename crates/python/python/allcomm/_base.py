"""What every part of a communicator has: its ranks, and the way of a mistake to the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from . import _native
from ._errors import Error, InvalidArgumentError


class Base:
    def __init__(self, handle: _native.Handle) -> None:
        self._handle = handle
        rank, size, node_ranks, node_count = handle.place()
        self.rank: int = rank
        self.size: int = size
        self.node_ranks: tuple[int, ...] = tuple(node_ranks)
        """The ranks on this rank's node."""
        self.local_rank: int = node_ranks.index(rank)
        """This rank's place among those."""
        self.node_count: int = node_count

    def _refuse(self, collective: str, mistake: Exception) -> NoReturn:
        """Raises, once the other ranks know that this one can't make its call."""
        if not isinstance(mistake, Error):
            try:
                self._handle.refuse(collective, describe(mistake))
            except InvalidArgumentError as error:
                raise error.with_traceback(None) from None
            except Error:
                # The communicator has ended, perhaps because a signal's handler has raised this.
                pass
        raise mistake

    @contextmanager
    def _together(self, collective: str) -> Iterator[None]:
        """For the checks before a collective, and that itself."""
        try:
            yield
        except Exception as mistake:
            self._refuse(collective, mistake)

    @contextmanager
    def _alone(self, call: str) -> Iterator[None]:
        """For a call that the other ranks take no part in."""
        try:
            yield
        except (TypeError, ValueError, OverflowError, BufferError) as mistake:
            if isinstance(mistake, Error):
                raise
            raise InvalidArgumentError(f"{call}: {describe(mistake)}") from None


def describe(mistake: BaseException) -> str:
    """Its message, with the notes that say which argument it is about."""
    return "; ".join([str(mistake) or type(mistake).__name__, *getattr(mistake, "__notes__", ())])
