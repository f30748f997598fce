"""The end of a rank: an uncaught exception ends the job, and an exit leaves nobody waiting."""

import atexit
import functools
import sys
import traceback
from types import TracebackType

from . import _native

# Before the program's own handlers are registered, so that those can still communicate.
atexit.register(_native.wind_down)


@functools.cache
def watch_for_exceptions() -> None:
    """From now on an uncaught exception, once it is printed, fails every communicator."""
    print_traceback = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if print_traceback is sys.__excepthook__:
            # In one piece, since other ranks may be printing theirs.
            sys.stderr.write("".join(traceback.format_exception(error)))
        else:
            print_traceback(kind, error, trace)
        if not (sys.flags.inspect or hasattr(sys, "ps1")):
            try:
                sys.stderr.flush()
                sys.stdout.flush()
            finally:
                _native.fail_all(f"{kind.__name__}: {error}")

    sys.excepthook = hook
