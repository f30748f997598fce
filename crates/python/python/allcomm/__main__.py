"""`python -m allcomm -n 4 script.py`: starts the ranks of a job on this node."""

import argparse
import os
import signal
import socket
import sys

from . import _supervisor
from ._launchers import STORE

MAX_RANKS = 1024


def parse() -> tuple[int, list[str]]:
    """Returns the number of ranks, and the arguments of each one's Python."""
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
    command = given.script
    if given.m:
        command = ["-m", *given.m, *command]
    elif given.c:
        command = ["-c", *given.c, *command]
    if not command:
        parser.error("name a script, a module or code to run")
    return given.ranks, command


def reserve_port() -> socket.socket:
    """Returns a socket that keeps a port from other programs, but lets rank 0 listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def variables(size: int, port: int) -> dict[str, str]:
    """Returns the variables that torchrun sets, so that `init_process_group` works too."""
    threads = max(1, len(os.sched_getaffinity(0)) // size)
    return {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def main() -> int:
    size, arguments = parse()
    # With -P the package's own folder stays off the path, and -S saves time.
    command = [sys.executable, "-P", "-S", _supervisor.__file__, STORE, str(size)]
    command += [sys.executable, *arguments]
    signals_received: list[int] = []
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    holder = reserve_port()
    _, port = holder.getsockname()
    supervisor = _supervisor.start_child(
        command, variables(size, port), has_stdin=True, last_signal=signal.SIGTERM
    )

    def stop(number: int, _: object) -> None:
        signals_received.append(number)
        os.kill(supervisor.pid, signal.SIGTERM)

    for number in _supervisor.stop_signals():
        signal.signal(number, stop)
    # As a container's first process, this one is also given every orphan to reap.
    pid, status = os.wait()
    while pid != supervisor.pid:
        pid, status = os.wait()
    for number in _supervisor.stop_signals():
        signal.signal(number, signal.SIG_IGN)
    holder.close()
    supervisor.returncode = os.waitstatus_to_exitcode(status)
    if signals_received:
        return _supervisor.exit_status(-signals_received[0])
    return _supervisor.exit_status(supervisor.returncode)


if __name__ == "__main__":
    sys.exit(main())
