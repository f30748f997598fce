"""Running a test's body, or a script, as the ranks of a job."""

import functools
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import allcomm
import pytest

HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"
DEADLINE_SECONDS = 240

ON_NCCL = os.environ.get("TEST_ROUTE") == "nccl"
"""Whether GPU arrays take the route of ranks that have a GPU each, on which calls are enqueued."""

NCCL = {"ALLCOMM_DEVICE_ROUTE": "nccl", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


class Output(NamedTuple):
    stdout: str
    stderr: str


def start(command: list[Any], **variables: str) -> subprocess.Popen[str]:
    """Starts a job, with these `variables` and with the tests' folder on its path."""
    route = NCCL if ON_NCCL else {}
    env = {"ALLCOMM_TIMEOUT": "60s", **os.environ, **route, **variables}
    folders = [HERE, os.environ.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(list(map(str, command)), env=env, text=True, **pipes)


def finish(job: subprocess.Popen[str], *, succeeds: bool = True) -> Output:
    """Waits for a job, and checks whether it `succeeds`."""
    try:
        out, err = job.communicate(timeout=DEADLINE_SECONDS)
    finally:
        job.terminate()
    assert (job.returncode == 0) == succeeds, f"status {job.returncode}\n{out}\n{err}"
    return Output(out, err)


def launcher(size: int) -> list[Any]:
    # Tests run side by side, and would all be bound to the first cores.
    return [sys.executable, "-m", "allcomm", "--no-bind", "-n", size]


def torchrun(size: int) -> list[Any]:
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *local, "--nproc-per-node", size]


def by_hand(size: int, code: str) -> None:
    """Runs `code` as ranks that have no launcher, but only the variables that PyTorch reads."""
    with socket.socket() as holder:
        # This keeps the port from other programs, but lets rank 0 listen on it.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address, port = holder.getsockname()
        job = {"WORLD_SIZE": str(size), "MASTER_ADDR": address, "MASTER_PORT": str(port)}
        ranks = [start([sys.executable, "-c", code], RANK=str(rank), **job) for rank in range(size)]
        for rank in ranks:
            finish(rank)


def run(size: int, code: str, *, succeeds: bool = True, **variables: str) -> Output:
    """Runs `code`, in which `world` is the communicator."""
    preamble = "import allcomm, numpy, os, signal, sys, time\nworld = allcomm.init()\n"
    return finish(start([*launcher(size), "-c", preamble + code], **variables), succeeds=succeeds)


def fails_at_exit(size: int, code: str, words: str, **variables: str) -> str:
    """Runs `code`, to whose end all ranks must get. The job must fail nonetheless, with `words`."""
    # No rank exits before all are done, since the launcher would then end the others.
    before = "apart = allcomm.init(timeout=60)\n"
    out, err = run(size, f"{before}{code}\napart.barrier()", succeeds=False, **variables)
    assert words in err and "ending the job" in err and "Traceback" not in err, err
    return out


def on_ranks(
    *sizes: int, fails_with: str = "", **variables: str
) -> Callable[[Callable[..., None]], Callable[[], None]]:
    """Makes a test of a function that each rank calls with its communicator.

    With `fails_with`, all ranks must get to the body's end, and the job then fail with that.
    """

    def decorate(body: Callable[..., None]) -> Callable[[], None]:
        def test() -> None:
            module = body.__module__
            code = f"import {module}\n{module}.{body.__name__}.body(world)"
            for size in sizes:
                if fails_with:
                    fails_at_exit(size, code, fails_with, **variables)
                else:
                    run(size, code, **variables)

        functools.update_wrapper(test, body)
        # Otherwise pytest would take the body's argument for a fixture.
        del test.__wrapped__
        test.body = body
        return test

    return decorate


@contextmanager
def mistake_of(world: allcomm.Communicator, rank: int, words: str) -> Iterator[None]:
    """Wraps a call in which `rank` does wrong. All must hear why, and be able to go on."""
    kind = allcomm.InvalidArgumentError if world.rank == rank else allcomm.PeerFailedError
    with pytest.raises(kind, match=words) as raised:
        yield
    assert raised.value.ranks == (() if world.rank == rank else (rank,))
    assert world.all_reduce_scalar(1) == world.size
