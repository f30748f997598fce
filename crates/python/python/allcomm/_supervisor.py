"""The parent of the ranks of `python -m allcomm`, which outlives all that they start.

It is a process of its own so that it can clean up when the launcher is killed, and so that the
only children it has are the job's. It runs as a script, and imports nothing of the package.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

# How long the job's processes get to end by themselves, and then after SIGTERM.
_SECONDS_TO_END = 0.5
_SECONDS_AFTER_SIGTERM = 2.0

_POLL_SECONDS = 0.01

# A shell adds this to the number of a signal that has ended a process.
_STATUS_OF_SIGNALS = 128

# These are options of Linux's prctl.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def record(key: str, value: str) -> bytes:
    """Formats an entry of the job's store."""
    return f"{key} {value}\n".encode()


def ended_key(rank: int) -> str:
    """Returns the key that is set once a rank has exited."""
    return f"allcomm-ended-{rank}"


def stop_signals() -> set[signal.Signals]:
    """Returns the signals that end the job. One that is ignored, as under nohup, stays so."""
    usual = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT}
    heeded = {number for number in usual if signal.getsignal(number) != signal.SIG_IGN}
    return heeded | {signal.SIGTERM}


def start_child(
    command: list[str], variables: dict[str, str], *, has_stdin: bool, last_signal: int
) -> subprocess.Popen[bytes]:
    """Starts a process that gets the `last_signal` when this one ends, however that happens."""
    prctl = ctypes.CDLL(None).prctl
    parent = os.getpid()

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, last_signal)
        if os.getppid() != parent:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    stdin = None if has_stdin else subprocess.DEVNULL
    return subprocess.Popen(command, env=os.environ | variables, stdin=stdin, preexec_fn=prepare)


def _reap() -> dict[int, int]:
    """Returns the return code of each child that has ended since the last call, by its id."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            ended[pid] = os.waitstatus_to_exitcode(status)
    return ended


def exit_status(return_code: int) -> int:
    """Converts a return code, which is minus the number of a fatal signal, as a shell does."""
    return return_code if return_code >= 0 else _STATUS_OF_SIGNALS - return_code


def _has_child(kind: int, pid: int) -> bool:
    try:
        os.waitid(kind, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _children(ranks: list[int]) -> set[int]:
    """Returns the ranks that are left, and the orphans that have come to this process.

    A child's id is not given to another process until it is reaped, so it is safe to signal.
    """
    listed = [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit()]
    return {pid for pid in ranks + listed if _has_child(os.P_PID, pid)}


def _signal_all(pids: set[int], number: int) -> bool:
    """Says whether the signal has reached any. A process may have become another user's."""
    has_reached_any = False
    for pid in pids:
        with contextlib.suppress(PermissionError):
            os.kill(pid, number)
            has_reached_any = True
    return has_reached_any


def _end_all(ranks: list[int]) -> None:
    """Returns once no process of the job is left. As each ends, its children become this one's."""
    start = time.monotonic()
    warned: set[int] = set()
    while True:
        _reap()
        if not _has_child(os.P_ALL, 0):
            return
        waited = time.monotonic() - start
        if waited > _SECONDS_TO_END + _SECONDS_AFTER_SIGTERM:
            if not _signal_all(_children(ranks), signal.SIGKILL):
                return
        elif waited > _SECONDS_TO_END:
            children = _children(ranks)
            _signal_all(children - warned, signal.SIGTERM)
            warned = children
        time.sleep(_POLL_SECONDS)


def _watch(ranks: list[int], store: int, awaited: set[signal.Signals]) -> int:
    """Waits until all ranks have ended or one has failed, and returns the job's exit status."""
    running = {pid: rank for rank, pid in enumerate(ranks)}
    while running:
        number = signal.sigwait(awaited)
        if number != signal.SIGCHLD:
            return exit_status(-number)
        for pid, code in _reap().items():
            rank = running.pop(pid, None)
            if rank is None:
                continue
            if code:
                how = f"exited with status {code}" if code > 0 else f"got signal {-code}"
                sys.stderr.write(f"allcomm: rank {rank} {how}, so the job ends\n")
                return exit_status(code)
            os.write(store, record(ended_key(rank), ""))
    return 0


def main(store_variable: str, size: int, command: list[str]) -> int:
    awaited = stop_signals() | {signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # The store has no name in any folder, so it ends with this process.
    store_path = f"/proc/{os.readlink('/proc/self')}/fd/{os.memfd_create('allcomm-store')}"
    store = os.open(store_path, os.O_WRONLY | os.O_APPEND)
    os.fchmod(store, 0o600)
    ranks = []
    try:
        for rank in range(size):
            variables = {store_variable: store_path, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            child = start_child(command, variables, has_stdin=rank == 0, last_signal=signal.SIGKILL)
            ranks.append(child)
        return _watch([process.pid for process in ranks], store, awaited)
    finally:
        _end_all([process.pid for process in ranks])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), sys.argv[3:]))
