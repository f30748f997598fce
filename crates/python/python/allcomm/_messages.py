"""A communicator's messages."""

import pickle
import threading
from typing import Any

from . import _native
from ._arrays import Array
from ._base import Base
from ._requests import ANY, Message, Request, Wildcard

# It is held from finding an object's message until a receive has taken it, and never in a wait.
_TAKING_OBJECT = threading.RLock()


def _wanted(source: int | Wildcard, tag: int | Wildcard) -> tuple[int | None, int | None]:
    """As the engine takes them, where `None` is any."""
    if source is None or tag is None:
        raise TypeError("the source or the tag is None; use allcomm.ANY for any")
    return None if source is ANY else source, None if tag is ANY else tag


class Messages(Base):
    """Messages between two ranks arrive in order. A rank of `None` is nobody.

    A receive checks the type and that the rows line up, and may have more room than its message
    needs. A message that is neither received nor discarded fails the job.
    """

    def send(self, array: Array, to: int | None, tag: int = 0) -> None:
        """Sends an array. A long one waits for its receive."""
        with self._alone("send"):
            _native.transfer(self._handle, array, True, (to, tag))

    def receive(
        self, out: Array, source: int | Wildcard | None, tag: int | Wildcard = 0
    ) -> Message:
        """Receives into `out`."""
        if source is ANY or tag is ANY:
            request = self.start_receive(out, source, tag)
            try:
                request.wait()
            finally:
                request.cancel()
            assert request.message
            return request.message
        with self._alone("receive"):
            return Message(source, tag, _native.transfer(self._handle, out, False, (source, tag)))

    def send_receive(
        self, array: Array, to: int | None, out: Array, source: int | None, tag: int = 0
    ) -> Message:
        """Sends and receives at once, so that a ring of ranks can't deadlock."""
        with self._alone("send_receive"):
            length = _native.exchange(self._handle, [array, out], [to, source], tag)
        return Message(source, tag, length)

    def start_send(self, array: Array, to: int | None, tag: int = 0) -> Request:
        """Starts a send."""
        with self._alone("send"):
            return Request(_native.start_send(self._handle, array, to, tag))

    def start_receive(
        self, out: Array, source: int | Wildcard | None, tag: int | Wildcard = 0
    ) -> Request:
        """Starts a receive."""
        return self._start_receive(out, source, tag, must_fill=False)

    def _start_receive(
        self, out: Array, source: int | Wildcard | None, tag: int | Wildcard, must_fill: bool
    ) -> Request:
        is_wild = source is ANY or (tag is ANY and source is not None)
        peer, number = None if source is ANY else source, 0 if tag is ANY else tag
        with self._alone("receive"):
            wanted = None if is_wild and tag is ANY else number
            operation = _native.start_receive(self._handle, out, peer, wanted, is_wild, must_fill)
        return Request(operation, None if is_wild else (peer, number))

    def probe(
        self, source: int | Wildcard = ANY, tag: int | Wildcard = ANY, timeout: float | None = None
    ) -> Message | None:
        """Waits for a message without receiving it. `None` after `timeout` seconds."""
        with self._alone("probe"):
            found = _native.probe(self._handle, *_wanted(source, tag), timeout)
        return None if found is None else Message(*found)

    def discard(self, source: int | Wildcard, tag: int | Wildcard = 0) -> Message:
        """Waits for a message of any type and length, and drops it on purpose."""
        with self._alone("discard"):
            return Message(*_native.discard(self._handle, *_wanted(source, tag)))

    def discard_rest(self) -> None:
        """Says that the messages which are unreceived when this rank leaves are of no use."""
        self._handle.discard_rest()

    def send_object(self, value: object, to: int | None, tag: int = 0) -> None:
        """Sends anything that pickles."""
        self.send(pickle.dumps(value, -1), to, tag)

    def receive_object(
        self, source: int | Wildcard, tag: int | Wildcard = 0
    ) -> tuple[Any, Message]:
        """Receives what `send_object` has sent."""
        while True:
            with _TAKING_OBJECT:
                if message := self.probe(source, tag, timeout=0):
                    data = bytearray(message.length)
                    request = self.start_receive(data, message.source, message.tag)
                    break
            # Another thread may take the message that ends this wait.
            self.probe(source, tag)
        request.wait()
        return pickle.loads(data), message
