"""Forming a group, whose members alone take part, from the store that PyTorch gives it."""

import functools
import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from .. import _launchers, _native, _start
from .._base import Place
from .._communicator import Communicator
from .._errors import MismatchError, TimeoutError
from ._group import NAME, Group

_SAME_LIST = "all ranks must call new_group with the same list of ranks, in the same order of calls"

# The fingerprint of the latest default group of ours, which is the same on all ranks.
_default_fingerprint: int | None = None

# The process whose place in the default group this one has inherited.
_ancestor: _launchers.Ancestor | None = None


@dataclass(frozen=True)
class Options:
    """The back end's options, for the `pg_options` of `init_process_group` or `new_group`.

    If a collective fails in a GPU stream, the process ends before anything can read its results.
    With `will_synchronize` it goes on: the program promises to call `allcomm.torch.synchronize`,
    which raises the error, before it uses any result of that group's.
    """

    will_synchronize: bool = False


def create(group: Any, options: Any) -> Group:
    """Forms the group that PyTorch describes in `group`. `options` are its `pg_options`."""
    global _default_fingerprint, _ancestor
    is_default = not group.global_ranks_in_group
    members = list(group.global_ranks_in_group or range(group.group_size))
    rank = members[group.group_rank]
    timeout = group.timeout.total_seconds()
    if is_default:
        _ancestor = _ancestor_in(group.store, rank)
    if _ancestor:
        size = len(members)
        place = Place(group.group_rank, size, node_ranks=list(range(size)), node_count=1)
        return Group(Communicator(_start.handle_of_child(_ancestor), place), members, timeout)
    will_synchronize = isinstance(options, Options) and options.will_synchronize
    settings = _native.Settings(timeout=timeout, will_synchronize=will_synchronize)
    _start.load_nccl_if_named()
    if is_default:
        rendezvous = _native.Rendezvous(group.store, "init", rank, members, settings)
        _default_fingerprint = rendezvous.fingerprint()
    else:
        rendezvous = _meet_subgroup(group.store, rank, members, settings)
    world_size = len(members) if is_default else dist.get_world_size()
    if _are_mpi_ranks(world_size) and rendezvous.spans_nodes():
        mpi_ranks = rendezvous.all_gather(b"%d" % _mpi_rank())
        handle = _native.of_world_ranks([int(text) for text in mpi_ranks], settings)
    else:
        handle = rendezvous.join()
    if is_default and len(members) > 1:
        group.store.set(_taken_key(rank, os.getpid()), "")
        _launchers.note_joined(Place.of(handle))
    return Group(_start.opened(handle), members, timeout)


def _meet_subgroup(
    store: Any, rank: int, members: list[int], settings: _native.Settings
) -> _native.Rendezvous:
    """Only ranks with the same list meet. Each also posts its list, to show where those differ.

    PyTorch uses a group's name again under the next default group, and after a restart. So a list's
    key has the default group's fingerprint in it, and lists are posted only if that group is ours.
    """

    def list_key(member: int) -> str:
        return f"allcomm-{_default_fingerprint}-list-{member}"

    def compare_lists(absent: int) -> None:
        if not store.check([list_key(absent)]):
            return
        theirs = store.get(list_key(absent)).decode()
        if theirs != str(members):
            said = f"rank {absent} passed {theirs}, rank {rank} passed {members}"
            why = f"new_group: {said}; {_SAME_LIST}"
            _native.note_failure(why)
            raise MismatchError(why, [absent])

    check_absent = None
    if _default_fingerprint is not None and NAME in dist.get_backend():
        store.set(list_key(rank), str(members))
        check_absent = compare_lists
    try:
        return _native.Rendezvous(store, "new_group", rank, members, settings, check_absent)
    except TimeoutError as error:
        raise TimeoutError(f"{error}; {_SAME_LIST}", error.ranks) from None


def _taken_key(rank: int, pid: int) -> str:
    return f"allcomm-rank-{rank}-is-process-{pid}"


def _ancestor_in(store: Any, rank: int) -> _launchers.Ancestor | None:
    """Returns the ancestor that has this `rank`, unless its children use another `store`."""
    ancestor = _launchers.joined_ancestor()
    if ancestor and store.check([_taken_key(rank, ancestor.pid)]):
        return ancestor
    return None


def _are_mpi_ranks(world_size: int) -> bool:
    """Says whether PyTorch's ranks are an MPI launcher's, and not workers of those ranks."""
    launcher = _native.mpi_launcher()
    return _native.HAS_MPI and launcher is not None and launcher.ranks in (None, world_size)


@functools.cache
def _mpi_rank() -> int:
    """Starts MPI. The first group on several nodes is the default one, which has all ranks."""
    return Place.of(_native.init_mpi(_native.Settings())).rank
