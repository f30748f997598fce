"""Telling a rank from its children, which inherit all the launcher's variables."""

import hashlib
import json
import os
from typing import NamedTuple

from . import _native
from ._base import Place

_OUR_STORE = "ALLCOMM_STORE"

# PMIx's variables are not among these, because `MPI_Init` may set them itself.
_OF_MPI_LAUNCHERS = [
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK",
    "PMI_SIZE",
    "PMI_FD",
    "SLURM_STEP_ID",
]

# A rank sets this once it has joined, for its children to inherit. It is not a setting.
_JOINED = "_ALLCOMM_JOINED"


class Ancestor(NamedTuple):
    """A process that has taken the rank which this one has inherited."""

    pid: int
    place: Place


def _identity() -> str:
    """Returns a hash of the variables that `init` goes by, of which one has a secret in it.

    A launcher that a rank runs changes them.
    """
    if _native.mpi_launcher():
        variables = _OF_MPI_LAUNCHERS
    else:
        store = [_OUR_STORE] if _OUR_STORE in os.environ else ["MASTER_ADDR", "MASTER_PORT"]
        variables = [*store, "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"]
    values = [os.environ.get(variable) for variable in variables]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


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
