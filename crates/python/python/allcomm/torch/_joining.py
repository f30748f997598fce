"""Forming a group, whose members alone take part, from the store that PyTorch gives it."""

import functools
import hashlib
import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from .. import _launchers, _native, _start
from .._base import Place
from .._communicator import Communicator
from .._errors import Error, MismatchError, TimeoutError, UnavailableError
from .._stores import Meeting
from ._group import NAME, Group

_SAME_LIST = "all ranks must call new_group with the same list of ranks, in the same order of calls"

# The name under which the latest default group of ours has met, which is the same on all ranks.
_default_name = ""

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


class _Subgroup(Meeting):
    """Only ranks with the same list meet. Each also posts its list, to show where those differ."""

    def _list_key(self, member: int) -> str | None:
        """Returns the key of a member's list, if the default group is ours.

        PyTorch uses a group's name again under the next default group, so the key has the name of
        that default group, which is never used again.
        """
        is_known = _default_name and NAME in dist.get_backend()
        return f"{_default_name}-list-{member}" if is_known else None

    def post_list(self) -> None:
        if key := self._list_key(self.rank):
            self.store.set(key, str(self.members))

    def why_absent(self, member: int) -> Error | None:
        key = self._list_key(member)
        if key and self.store.check([key]):
            theirs = self.store.get(key).decode()
            if theirs != str(self.members):
                said = f"rank {member} passed {theirs}, rank {self.rank} passed {self.members}"
                return MismatchError(f"new_group: {said}; {_SAME_LIST}", [member])
        return None

    def timed_out(self, absent: list[int]) -> Error:
        waited = f"gave up after {self.timeout:g}s of waiting for ranks {absent} of {self.members}"
        return TimeoutError(f"new_group: {waited}; {_SAME_LIST}", absent)


def create(group: Any, options: Any) -> Group:
    """Forms the group that PyTorch describes in `group`. `options` are its `pg_options`."""
    global _default_name, _ancestor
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
    name = _meeting_name(group.store, rank, members)
    meeting: Meeting
    if is_default:
        _default_name = name
        meeting = Meeting(group.store, name, rank, members, timeout)
    else:
        meeting = _Subgroup(group.store, name, rank, members, timeout)
        meeting.post_list()
    _start.load_nccl_if_named()
    try:
        handle = meeting.join(settings)
    except UnavailableError as error:
        world_size = len(members) if is_default else dist.get_world_size()
        if not (error.ranks and _are_mpi_ranks(world_size)):
            raise
        mpi_ranks = meeting.all_gather("mpi", str(_mpi_rank()))
        handle = _native.of_world_ranks([int(text) for text in mpi_ranks], settings)
    if is_default and len(members) > 1:
        group.store.set(_taken_key(rank, os.getpid()), "")
        _launchers.note_joined(Place.of(handle))
    return Group(_start.opened(handle), members, timeout)


def _taken_key(rank: int, pid: int) -> str:
    return f"allcomm-rank-{rank}-is-process-{pid}"


def _ancestor_in(store: Any, rank: int) -> _launchers.Ancestor | None:
    """Returns the ancestor that has this `rank`, unless its children use another `store`."""
    ancestor = _launchers.joined_ancestor()
    if ancestor and store.check([_taken_key(rank, ancestor.pid)]):
        return ancestor
    return None


def _meeting_name(store: Any, rank: int, members: list[int]) -> str:
    """Returns a new name for the group, since a store outlasts its groups and even a restart."""
    digest = hashlib.blake2b(str(members).encode(), digest_size=8).hexdigest()
    prefix = f"allcomm-{_launchers.restarts()}-{digest}"
    joins = store.add(f"{prefix}-joins-{rank}", 1)
    return f"{prefix}-{joins}"


def _are_mpi_ranks(world_size: int) -> bool:
    """Says whether PyTorch's ranks are an MPI launcher's, and not workers of those ranks."""
    launcher = _launchers.mpi_launcher()
    return _native.HAS_MPI and launcher is not None and launcher.ranks in (None, world_size)


@functools.cache
def _mpi_rank() -> int:
    """Starts MPI. The first group on several nodes is the default one, which has all ranks."""
    return Place.of(_native.init_mpi(_native.Settings())).rank
