"""PyTorch's claims on collectives and messages that have been started."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Error, TimeoutError
from .._requests import Request
from ._order import Turn, expect_callbacks, refuse_deadlock

NO_TIMEOUT = timedelta(0)

unseen_errors: dict[concurrent.futures.Future[None], Exception] = {}
"""The errors of collectives that nobody has asked about. At the exit they fail the job."""


def seconds(timeout: timedelta | None) -> float | None:
    """Converts a timeout. PyTorch has both zero and a negative time for none."""
    return timeout.total_seconds() if timeout and timeout > NO_TIMEOUT else None


def blame_world_ranks(error: Error, members: Sequence[int]) -> None:
    """Renumbers the ranks of an error of a group's, since PyTorch's calls take the world's."""
    error.ranks = tuple(members[rank] for rank in error.ranks)


def _timed_out(timeout: timedelta | None) -> TimeoutError:
    return TimeoutError(f"wait: the operation has timed out after {seconds(timeout):g}s")


class Work(dist.Work):
    """A collective. It is over on the host once its work on the GPU has been enqueued."""

    def __init__(self, outputs: list[Tensor], stream: torch.cuda.Stream | None) -> None:
        super().__init__()
        self._outputs = outputs
        self._stream = stream
        self.turn: Turn | None = None
        """Its place in the order, unless it was made at once."""
        self._event: torch.cuda.Event | None = None
        self._outcome = concurrent.futures.Future[None]()
        self._future: torch.futures.Future[Any] | None = None

    def succeed(self) -> None:
        """Marks the end of its work in its stream, and runs the callbacks."""
        if self._stream:
            self._event = self._stream.record_event()
        self._outcome.set_result(None)

    def fail(self, error: Exception) -> None:
        unseen_errors[self._outcome] = error
        self._outcome.set_exception(error)

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        if not self._outcome.done():
            if self.turn:
                refuse_deadlock(self.turn)
            if not concurrent.futures.wait([self._outcome], seconds(timeout)).done:
                raise _timed_out(timeout)
        if error := self.exception():
            raise error
        if self._stream and self._event:
            torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._outcome.done() and (not self._event or self._event.query())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        if not self._outcome.done():
            return None
        unseen_errors.pop(self._outcome, None)
        return self._outcome.exception()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            if self.turn:
                expect_callbacks(self.turn)
            # The callback must not hold `self`, which holds the callback.
            stream = self._stream
            outputs = self._outputs
            over: Any = torch.futures.Future(devices=[stream.device] if stream else None)
            # PyTorch's C++ sees an error only if a callback has raised it.
            self._future = over.then(lambda over: over.value())

            def complete(outcome: concurrent.futures.Future[None]) -> None:
                # Nothing tells us whether the future is waited for, so its error stays unseen.
                if error := outcome.exception():
                    over.set_exception(error)
                    return
                with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                    over.set_result(outputs)

            self._outcome.add_done_callback(complete)
        return self._future


class Transfer(dist.Work):
    """A send or a receive among these `members`. `finish` is what is left to do once it is over."""

    def __init__(
        self,
        request: Request,
        tensor: Tensor,
        members: Sequence[int],
        finish: Callable[[], object] | None = None,
    ) -> None:
        super().__init__()
        self._request = request
        self._tensor = tensor
        self._members = members
        self._finish = finish

    def _is_over(self, timeout: float | None) -> bool:
        try:
            is_over = self._request.wait(timeout)
        except Error as error:
            blame_world_ranks(error, self._members)
            raise
        if is_over and self._finish:
            finish = self._finish
            self._finish = None
            finish()
        return is_over

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        if not self._is_over(seconds(timeout)):
            raise _timed_out(timeout)
        return True

    def is_completed(self) -> bool:
        return self._is_over(0)

    def result(self) -> list[Tensor]:
        self.wait()
        return [self._tensor]

    def source_rank(self) -> int:
        message = self._request.message
        return -1 if message is None or message.source is None else message.source

    _source_rank = source_rank
