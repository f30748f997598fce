"""`python -m allcomm -n 4 script.py`: starts the ranks of a job on this node."""

import argparse
import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

from ._start import STORE

MAX_RANKS = 1024

# How long the others get to end by themselves after a rank has failed, and after SIGTERM.
GRACE_SECONDS = 0.5, 2.0

_PR_SET_PDEATHSIG = 1


def parse() -> tuple[int, list[str]]:
    parser = argparse.ArgumentParser(
        "python -m allcomm",
        usage="%(prog)s -n RANKS (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]",
        description="Runs a Python program as several ranks on this node.",
    )
    parser.add_argument("-n", "-np", dest="ranks", type=int, required=True, help="how many")
    for option in ("-m", "-c"):
        parser.add_argument(option, nargs=argparse.REMAINDER, help="as for python")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="and its arguments")
    given = parser.parse_args()
    if not 1 <= given.ranks <= MAX_RANKS:
        parser.error(f"there can be 1 to {MAX_RANKS} ranks, not {given.ranks}")
    command = (["-m", *given.m] if given.m else ["-c", *given.c] if given.c else []) + given.script
    if not command:
        parser.error("name a script, a module or code to run")
    return given.ranks, command


def variables(size: int, store: str) -> dict[str, str]:
    """The store's, and torchrun's, so that `init_process_group` works too."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    threads = max(1, len(os.sched_getaffinity(0)) // size)
    return {
        "OMP_NUM_THREADS": str(threads),
        **os.environ,
        STORE: store,
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def first_failure(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Waits until all have ended or one has failed, and returns the job's exit status."""
    running = {process.pid: rank for rank, process in enumerate(ranks)}
    while running:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended
        rank = running.pop(ended.si_pid)
        if status := ranks[rank].wait():
            how = f"exited with status {status}" if status > 0 else f"got signal {-status}"
            print(f"allcomm: rank {rank} {how}, so the job ends", file=sys.stderr)
            return status if status > 0 else 128 - status
    return 0


def end(ranks: list[subprocess.Popen[bytes]]) -> None:
    for number, grace in zip((signal.SIGTERM, signal.SIGKILL), GRACE_SECONDS, strict=True):
        deadline = time.monotonic() + grace
        for process in ranks:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.send_signal(number)
    for process in ranks:
        process.wait()


def main() -> int:
    size, command = parse()
    prctl, ranks = ctypes.CDLL(None).prctl, []
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="allcomm-") as store:
        common = variables(size, store)
        try:
            for rank in range(size):
                process = subprocess.Popen(
                    [sys.executable, *command],
                    env={**common, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdin=subprocess.DEVNULL if rank else None,
                    preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
                )
                ranks.append(process)
            return first_failure(ranks)
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            end(ranks)


if __name__ == "__main__":
    sys.exit(main())
