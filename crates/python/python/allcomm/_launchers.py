"""What the environment says of how this process was started."""

import json
import os
from typing import NamedTuple

from . import _native
from ._base import Place
from ._errors import InvalidArgumentError

STORE = "ALLCOMM_STORE"
"""The variable in which `python -m allcomm` gives the path of its store."""

# A rank sets this once it has joined, for its children to inherit. It is not a setting.
_JOINED = "_ALLCOMM_JOINED"


class Ancestor(NamedTuple):
    """A process that has taken the rank which this one has inherited."""

    pid: int
    place: Place


def _number(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except ValueError:
        found = os.environ[variable]
        raise InvalidArgumentError(f"init: {variable} is {found!r}, and not a number") from None


def rank_and_size() -> tuple[int, int] | None:
    """Returns the rank and the number of ranks that torchrun, or a launcher like it, has given."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    rank = _number("RANK")
    size = _number("WORLD_SIZE")
    if not 0 <= rank < size:
        raise InvalidArgumentError(f"init: RANK is {rank}, and WORLD_SIZE {size}")
    return rank, size


def restarts() -> str:
    """Returns how often torchrun has restarted the job. Its store outlasts a restart."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def mpi_launcher() -> _native.Launcher | None:
    """Returns the MPI launcher whose rank this process is, if there is one.

    Under `srun torchrun` every worker inherits srun's variables, but it is torchrun that srun takes
    for its rank.
    """
    if STORE in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    return _native.mpi_launcher()


def _identity() -> list[str | None]:
    """Returns the variables that `init` goes by. A launcher that a rank runs changes them."""
    if _native.HAS_MPI and mpi_launcher():
        return []
    store = [STORE] if STORE in os.environ else ["MASTER_ADDR", "MASTER_PORT"]
    return [os.environ.get(variable) for variable in [*store, "RANK", "WORLD_SIZE"]]


def note_joined(place: Place) -> None:
    """Tells the children that this process starts from now on that its rank is taken."""
    os.environ[_JOINED] = json.dumps([os.getpid(), _identity(), place])


def joined_ancestor() -> Ancestor | None:
    """Returns the process that has taken the rank which this one has inherited, if one has."""
    if _JOINED not in os.environ:
        return None
    pid, identity, place = json.loads(os.environ[_JOINED])
    if pid == os.getpid() or identity != _identity():
        return None
    return Ancestor(pid, Place(*place))
