"""Operations that have been started, and what a receive learns of its message."""

import enum
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from . import _native
from ._errors import Error


class Wildcard(enum.Enum):
    ANY = enum.auto()


ANY: Final = Wildcard.ANY
"""In a receive or a probe: any rank, or any tag."""


class Message(NamedTuple):
    """Who sent a message, its tag, and how many elements it has."""

    source: int | None
    tag: int
    length: int


def message_of(envelope: _native.Envelope) -> Message:
    return Message(envelope.source, envelope.tag, envelope.length)


class Request:
    """An operation that has been started. Pass its arrays to no other call until it is over.

    It keeps them alive, and a result is there only after `wait`. If it is dropped, the operation
    goes on for the other ranks' sake. The job then fails if the operation does, or if it is a
    receive that has matched a message.
    """

    __slots__ = ("_operation", "_source", "_tag", "message")

    def __init__(
        self, operation: _native.Operation, source: int | None = None, tag: int | None = None
    ) -> None:
        """A receive with no wildcard passes its `source` and its `tag`."""
        self._operation = operation
        self._source = source
        self._tag = tag
        self.message: Message | None = None
        """What a receive has taken, once it is over."""

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until it is over, or for `timeout` seconds, and says whether it is over."""
        envelope = self._operation.wait(timeout)
        if envelope is None:
            return False
        if envelope.source is not None:
            self.message = message_of(envelope)
        elif self._tag is not None:
            self.message = Message(self._source, self._tag, envelope.length)
        return True

    def test(self) -> bool:
        """Says whether it is over."""
        return self.wait(0)

    def cancel(self) -> bool:
        """Withdraws a receive that no message has matched, and says whether it did."""
        is_withdrawn = self._operation.cancel()
        if is_withdrawn:
            self._tag = None
        return is_withdrawn


def wait_all(requests: Iterable[Request]) -> None:
    """Waits for all, even if some fail, and then raises the first error."""
    errors = []
    for request in requests:
        try:
            request.wait()
        except Error as error:
            errors.append(error)
    if errors:
        raise errors[0]


def wait_any(requests: Sequence[Request], timeout: float | None = None) -> int | None:
    """Waits until one of the requests is over, and returns its index.

    It returns `None` if all have been waited for, or after `timeout` seconds.
    """
    index = _native.wait_any([request._operation for request in requests], timeout)
    if index is not None:
        requests[index].wait()
    return index
