"""The first communicator, under whichever launcher has started the process."""

import importlib
import itertools
import math
import os
import sys
import threading
import weakref
from datetime import timedelta
from typing import Any, cast

from . import _exit, _launchers, _native, _nccl, _stores
from ._base import Place
from ._communicator import Communicator
from ._errors import InvalidArgumentError, MismatchError, UnavailableError
from ._native import Collective

_ONE_THREAD = (
    "ranks pair their calls of init by order, so make them all on the main thread, and give each "
    "other thread a duplicate()"
)

# PyTorch's stores need a limit.
_LONGEST_RENDEZVOUS = timedelta(days=365)

# Each call of `init` meets the other ranks under a name of its own.
_calls = itertools.count()

# The threads that have asked to join a job of several ranks, and what they have been given.
_threads: list[threading.Thread] = []
_worlds = weakref.WeakSet[Communicator]()


def init(
    *,
    timeout: float | None = None,
    device: int | None = None,
    reproducible: bool | None = None,
    will_synchronize: bool = False,
) -> Communicator:
    """Joins the ranks of `python -m allcomm`, torchrun or mpirun. Else it is a world of one.

    `timeout` is how many seconds a call waits for other ranks, or `math.inf`. `device` is this
    rank's GPU; by default it is that of the first array on one. With `reproducible`, every
    reduction is a left fold in rank order. Each is otherwise taken from its `ALLCOMM_` variable.

    If work that a call has left in a GPU stream fails, the process ends before anything can read
    its results. With `will_synchronize` it goes on: the program promises to call `synchronize`,
    which raises the error, before it uses any.

    One thread makes all of a process's calls of `init`. In a child of a rank, such as a worker of
    a `spawn` pool that imports the main module again, every call of the communicator raises.
    """
    settings = _native.Settings(
        timeout=timeout, device=device, reproducible=reproducible, will_synchronize=will_synchronize
    )
    if ancestor := _launchers.joined_ancestor():
        return Communicator(handle_of_child(ancestor), ancestor.place)
    load_nccl_if_named()
    launcher = _launchers.mpi_launcher()
    if launcher and _native.HAS_MPI:
        _admit_this_thread()
        return _paired(_native.init_mpi(settings))
    rank, size = _launchers.rank_and_size() or (0, 1)
    if size > 1:
        _admit_this_thread()
        name = f"allcomm-{_launchers.restarts()}-{next(_calls)}"
        timeout = settings.timeout()
        meeting = _stores.Meeting(_store(timeout), name, rank, range(size), timeout)
        return _paired(meeting.join(settings))
    if launcher and launcher.ranks != 1:
        raise UnavailableError(
            f"init: {launcher.description} has started this process, but this allcomm has no "
            f"MPI; use `python -m allcomm`, or {_stores.BUILD_WITH_MPI}. To run each process as "
            "one rank on purpose, unset that variable"
        )
    listener = _native.Listener()
    return opened(listener.join([listener.address()], [0], settings))


def handle_of_child(ancestor: _launchers.Ancestor) -> _native.Handle:
    """Makes a handle whose calls all raise, for a process that has inherited a rank."""
    return _native.Handle.absent(
        f"this process is a child of rank {ancestor.place.rank} (process {ancestor.pid}), and not "
        "a rank itself; communicate in the parent, or start the child as a job with "
        "`python -m allcomm`"
    )


def load_nccl_if_named() -> None:
    """A route that is named is set up in `init`, and not at the first array on a GPU."""
    if "nccl" in os.environ.get("ALLCOMM_DEVICE_ROUTE", "").lower():
        _nccl.load()


def _store(timeout: float) -> _stores.Store:
    if path := os.environ.get(_launchers.STORE):
        return _stores.Log(path)
    limit = timedelta(seconds=timeout) if math.isfinite(timeout) else _LONGEST_RENDEZVOUS
    rendezvous = importlib.import_module("torch.distributed").rendezvous("env://", timeout=limit)
    store, _, _ = next(rendezvous)
    return cast(_stores.Store, store)


def _admit_this_thread() -> None:
    """Fails the job if a second thread has called `init`, since the first may be wrongly paired."""
    if threading.current_thread() not in _threads:
        _threads.append(threading.current_thread())
    if len(_threads) > 1:
        why = f"init: threads {_threads[0].name!r} and {_threads[1].name!r} have both called it"
        _native.note_failure(why)
        for world in list(_worlds):
            world.abort(why)
        raise InvalidArgumentError(f"{why}; {_ONE_THREAD}")


def _has_rivals() -> bool:
    """Says whether a thread like this one, other than the main one, may call `init` too."""
    this = threading.current_thread()
    others = set(threading.enumerate()) - {this, threading.main_thread()}
    return any(other.daemon == this.daemon for other in others)


def _paired(handle: _native.Handle) -> Communicator:
    """Returns the communicator, once the ranks know that the same thread has joined on each.

    Threads go by their names, which matter only if some rank has several that could be confused.
    """
    world = opened(handle)
    _worlds.add(world)
    _admit_this_thread()
    thread = threading.current_thread()
    try:
        name = "the main one" if thread is threading.main_thread() else repr(thread.name)
        handle.agree_on(Collective.INIT, f"thread={name}")
    except MismatchError as error:
        try:
            # These are equal only if no rank has rivals.
            handle.agree_on(Collective.INIT, f"rivals={world.rank if _has_rivals() else None}")
        except MismatchError:
            raise MismatchError(f"{error}; {_ONE_THREAD}", error.ranks) from None
    if world.size > 1:
        _launchers.note_joined(Place.of(handle))
    return world


def from_mpi4py(
    comm: Any,
    *,
    timeout: float | None = None,
    device: int | None = None,
    reproducible: bool | None = None,
    will_synchronize: bool = False,
) -> Communicator:
    """Joins the ranks of one of mpi4py's communicators, which all call it and keep their `comm`.

    Without MPI in this build they must be on one node, and mpi4py only introduces them. The
    options are those of `init`.
    """
    settings = _native.Settings(
        timeout=timeout, device=device, reproducible=reproducible, will_synchronize=will_synchronize
    )
    mpi = sys.modules.get("mpi4py.MPI")
    if not mpi or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise InvalidArgumentError(f"from_mpi4py: {comm!r} is not a live intracommunicator")
    load_nccl_if_named()
    if _native.HAS_MPI:
        return opened(_native.from_fortran(comm.py2f(), settings))
    listener = _native.Listener()
    addresses = comm.allgather(listener.address())
    members = comm.allgather(mpi.COMM_WORLD.rank)
    return opened(_stores.connect(listener, addresses, members, settings))


def opened(handle: _native.Handle) -> Communicator:
    """Returns the communicator of a new `handle`, and watches this process's end from now on."""
    world = Communicator(handle)
    if world.size > 1:
        _exit.watch()
    return world
