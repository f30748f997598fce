"""A group's calls in order, on a thread unless the caller waits, and PyTorch's claims on them."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidArgumentError, TimeoutError
from .._requests import Request

_NO_TIMEOUT = timedelta(0)


def _seconds(timeout: timedelta | None) -> float | None:
    return timeout.total_seconds() if timeout else None


def _timed_out(timeout: timedelta | None) -> TimeoutError:
    return TimeoutError(f"wait: the operation has timed out after {_seconds(timeout):g}s")


class Work(dist.Work):
    """A collective. It is over on the host once its work on the GPU has been enqueued."""

    def __init__(self, outputs: list[Tensor], stream: torch.cuda.Stream | None = None) -> None:
        super().__init__()
        self._outputs, self._stream = outputs, stream
        self._thread_id: Callable[[], int] = int
        self._event: torch.cuda.Event | None = None
        self._outcome: concurrent.futures.Future[None] | None = None
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        if self._outcome:
            if self._thread_id() == threading.get_ident() and not self._outcome.done():
                raise InvalidArgumentError("a future's callback can't wait for a later collective")
            if not concurrent.futures.wait([self._outcome], _seconds(timeout)).done:
                raise _timed_out(timeout)
            self._outcome.result()
        if self._stream and self._event:
            torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        is_over = not self._outcome or self._outcome.done()
        return is_over and (not self._event or self._event.query())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome and self._outcome.done() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            stream, outputs = self._stream, self._outputs
            over: Any = torch.futures.Future(devices=[stream.device] if stream else None)
            # PyTorch's C++ sees an error only if a callback has raised it.
            self._future = over.then(lambda over: over.value())

            def complete(outcome: concurrent.futures.Future[None] | None) -> None:
                if outcome and (error := outcome.exception()):
                    over.set_exception(error)
                    return
                with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                    over.set_result(outputs)

            if self._outcome:
                self._outcome.add_done_callback(complete)
            else:
                complete(None)
        return self._future


class Transfer(dist.Work):
    """A send or a receive. `finish` is what is left to do once it is over."""

    def __init__(self, request: Request, tensor: Tensor, finish: Callable[[], object]) -> None:
        super().__init__()
        self._request, self._tensor, self._steps = request, tensor, [finish]

    def _is_over(self, seconds: float | None) -> bool:
        is_over = self._request.wait(seconds)
        while is_over and self._steps:
            self._steps.pop()()
        return is_over

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        if not self._is_over(_seconds(timeout)):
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


class Queue:
    """Runs a group's collectives in the order in which they were called."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "allcomm", self._note_thread)
        self._thread_id = self.calls = 0
        self._last: concurrent.futures.Future[None] | None = None
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}

    def _note_thread(self) -> None:
        self._thread_id = threading.get_ident()

    def lets_through(self, opts: Any) -> bool:
        """Counts a call, and says whether its caller waits for it and can just make it."""
        self.calls += 1
        if getattr(opts, "asyncOp", True):
            return False
        return not self._last or self._last.done() or threading.get_ident() == self._thread_id

    def submit(
        self, body: Callable[[], object], outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        """Runs `body`, which uses these tensors, after the earlier calls."""
        waits = not getattr(opts, "asyncOp", True)
        device = next((it.device for it in (*outputs, *inputs) if it.is_cuda), None)
        stream = torch.cuda.current_stream(device) if device else None
        # A future's callback may make a call and wait for it. If it was attached before the group's
        # next call, its own then comes straight after the one whose future it is, on any thread.
        if threading.get_ident() == self._thread_id:
            body()
            work = Work(outputs, stream)
            work._event = stream.record_event() if stream else None
            return work
        side = None
        if stream:
            side = self._side_streams.get(stream.device)
            side = side or self._side_streams.setdefault(stream.device, torch.cuda.Stream(device))
            for tensor in (*outputs, *inputs):
                if tensor.is_cuda and not tensor.is_sparse:
                    tensor.record_stream(side)
        work, ready = Work(outputs, side), stream.record_event() if stream else None
        outcome = work._outcome = concurrent.futures.Future[None]()
        work._thread_id = lambda: self._thread_id
        is_inference = torch.is_inference_mode_enabled()

        def later() -> None:
            try:
                with torch.inference_mode(is_inference):
                    if side and ready:
                        with torch.cuda.stream(side):
                            side.wait_event(ready)
                            body()
                            work._event = side.record_event()
                    else:
                        body()
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        self._last = self._thread.submit(later)
        if waits:
            work.wait()
        return work

    def close(self) -> None:
        """Waits for the calls that have been made."""
        self._thread.shutdown(wait=threading.get_ident() != self._thread_id)
