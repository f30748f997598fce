"""The order in which collectives run.

A group's calls run in the order in which they were made. So do the calls on GPU tensors of all
groups together: their kernels wait for the other ranks', so ranks that launched two in different
orders could each wait for ever in a different one. Calls on the CPU don't wait for other groups'.

A call that has to wait its turn, or whose caller doesn't wait for it, runs on its group's thread.
The callbacks of its future run there too, as part of its turn.
"""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from .. import _exit
from .._errors import InvalidArgumentError

# How long an exiting process lets its calls finish. It may be failing, and the other ranks may be
# waiting for its end.
_SECONDS_AT_EXIT = 5.0


@dataclass(eq=False, slots=True)
class Turn:
    """A call's place in the order."""

    lane: "Lane"
    number: int
    is_on_gpu: bool


class _Process:
    """What the groups share. `changed` guards every list of turns."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.numbers = itertools.count()
        self.on_gpu = deque[Turn]()
        self.busy_lanes = set[Lane]()


class _Thread(threading.local):
    turn: Turn | None = None
    """That of the call that it is running, or whose callbacks it is."""


def _has_before(turns: deque[Turn], turn: Turn) -> bool:
    return bool(turns) and turns[0].number < turn.number


def is_gpu_busy() -> bool:
    """Whether any group has a call on the GPU that has yet to be made."""
    return bool(_process.on_gpu)


class Lane:
    """One group's calls that are not over. `abort` ends them with an error, given a reason."""

    def __init__(self, abort: Callable[[str], None]) -> None:
        self.abort = abort
        self.turns = deque[Turn]()
        self._inbox = SimpleQueue[tuple[Turn, Callable[[], None]] | None]()
        self._thread: threading.Thread | None = None

    def holds_up(self) -> bool:
        """Whether this thread is in a callback that the group's later calls may be waiting for."""
        turn = _thread.turn
        return turn is not None and (turn.lane is self or turn.is_on_gpu)

    def catch_up(self, is_on_gpu: bool) -> None:
        """In such a callback, waits until a call can come straight after the callback's own."""
        assert _thread.turn
        self._wait_for_earlier(_thread.turn, is_on_gpu)

    def _wait_for_earlier(self, turn: Turn, is_on_gpu: bool) -> None:
        with _process.changed:
            while _has_before(self.turns, turn) or (
                is_on_gpu and _has_before(_process.on_gpu, turn)
            ):
                _process.changed.wait()

    def push(self, is_on_gpu: bool, run: Callable[[], None]) -> Turn:
        """Has the group's thread call `run`, which must not raise, in its turn."""
        with _process.changed:
            if not self._thread:
                thread = threading.Thread(target=self._serve, name="allcomm", daemon=True)
                thread.start()
                self._thread = thread
            turn = Turn(self, next(_process.numbers), is_on_gpu)
            self._inbox.put((turn, run))
            self.turns.append(turn)
            _process.busy_lanes.add(self)
            if is_on_gpu:
                _process.on_gpu.append(turn)
        return turn

    def _serve(self) -> None:
        while item := self._inbox.get():
            self._take(*item)
            # The call holds its tensors.
            del item

    def _take(self, turn: Turn, run: Callable[[], None]) -> None:
        self._wait_for_earlier(turn, turn.is_on_gpu)
        _thread.turn = turn
        try:
            run()
        finally:
            _thread.turn = None
            with _process.changed:
                self.turns.popleft()
                if not self.turns:
                    _process.busy_lanes.discard(self)
                if turn.is_on_gpu:
                    _process.on_gpu.popleft()
                _process.changed.notify_all()

    def close(self) -> None:
        """Waits for the calls that have been made."""
        thread, self._thread = self._thread, None
        if thread:
            self._inbox.put(None)
            if not self.holds_up():
                thread.join()


def refuse_deadlock(awaited: Turn) -> None:
    """Raises if this thread is in a callback that the `awaited` call is itself waiting for."""
    if _thread.turn and awaited.lane.holds_up() and awaited.number > _thread.turn.number:
        raise InvalidArgumentError("a future's callback can't wait for a later collective")


def _finish_calls() -> None:
    with _process.changed:
        _process.changed.wait_for(lambda: not _process.busy_lanes, _SECONDS_AT_EXIT)
        for lane in list(_process.busy_lanes):
            lane.abort("it has exited with calls under way")
        _process.changed.wait_for(lambda: not _process.busy_lanes, _SECONDS_AT_EXIT)


def _forget_calls() -> None:
    """A forked child has none of the threads that were to run them."""
    global _process
    _process = _Process()


_process = _Process()
_thread = _Thread()
_exit.before_wind_down.append(_finish_calls)
os.register_at_fork(after_in_child=_forget_calls)
