"""The first communicator, under whichever launcher has started the process."""

import importlib
import itertools
import os
import sys
from typing import Any

from . import _native, _stores
from ._communicator import Communicator
from ._errors import InvalidArgumentError, UnavailableError
from ._exit import watch_for_exceptions

STORE = "ALLCOMM_STORE"
"""The variable in which `python -m allcomm` names the folder of its store."""

# Those that Open MPI, MPICH's family and Slurm give the number of ranks in.
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

_calls = itertools.count()


def _number(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except (KeyError, ValueError):
        found = os.environ.get(variable)
        raise InvalidArgumentError(f"init: {variable} is {found!r}, and not a number") from None


def is_under_mpi() -> bool:
    return any(variable in os.environ for variable in _MPI_SIZES)


def init(
    *, timeout: float | None = None, device: int | None = None, reproducible: bool | None = None
) -> Communicator:
    """Joins the ranks of `python -m allcomm`, torchrun or mpirun. Else it is a world of one.

    `timeout` is how many seconds a call waits for other ranks, or `math.inf`. `device` is this
    rank's GPU; by default it is that of the first array on one. With `reproducible`, every
    reduction is a left fold in rank order. Each is otherwise taken from its `ALLCOMM_` variable.
    """
    settings = _native.Settings(timeout, device, reproducible)
    has_rank = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    is_launched = STORE in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    if _native.HAS_MPI and is_under_mpi() and not is_launched:
        return opened(_native.init_mpi(settings))
    if not has_rank:
        variable = next((name for name in _MPI_SIZES if name in os.environ), None)
        if variable and _number(variable) > 1:
            raise UnavailableError(
                f"init: an MPI launcher has started this process ({variable} is set), but this "
                f"allcomm has no MPI; use `python -m allcomm`, or {_stores.BUILD_WITH_MPI}"
            )
        listener = _native.Listener()
        return opened(listener.join([listener.address()], settings))
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if not 0 <= rank < size:
        raise InvalidArgumentError(f"init: RANK is {rank}, and WORLD_SIZE {size}")
    store: _stores.Store
    if STORE in os.environ:
        store = _stores.Folder(os.environ[STORE])
    else:
        store, _, _ = next(importlib.import_module("torch.distributed").rendezvous("env://"))
    name = f"allcomm-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{next(_calls)}"
    return opened(_stores.join(store, name, (rank, size), settings, timeout))


def from_mpi4py(
    comm: Any,
    *,
    timeout: float | None = None,
    device: int | None = None,
    reproducible: bool | None = None,
) -> Communicator:
    """A communicator of the ranks of one of mpi4py's, which all call it. That stays theirs.

    Without MPI in this build they must be on one node, and mpi4py only introduces them.
    """
    settings, mpi = _native.Settings(timeout, device, reproducible), sys.modules.get("mpi4py.MPI")
    if not mpi or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise InvalidArgumentError(f"from_mpi4py: {comm!r} is not a live intracommunicator")
    if _native.HAS_MPI:
        return opened(_native.from_fortran(comm.py2f(), settings))
    listener = _native.Listener()
    return opened(_stores.connect(listener, comm.allgather(listener.address()), settings))


def opened(handle: _native.Handle) -> Communicator:
    world = Communicator(handle)
    if world.size > 1:
        watch_for_exceptions()
    return world
