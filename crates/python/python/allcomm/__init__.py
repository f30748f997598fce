"""Fast, checked collective communication on NumPy, CuPy and PyTorch arrays.

>>> import allcomm, numpy
>>> world = allcomm.init()
>>> world.all_reduce(numpy.ones(2))
array([1., 1.])
"""

from . import _native
from ._communicator import Communicator
from ._errors import (
    DeviceError,
    Error,
    InvalidArgumentError,
    MismatchError,
    MpiError,
    OutOfMemoryError,
    PeerFailedError,
    PeerLeftError,
    TimeoutError,
    UnavailableError,
)
from ._grid import Grid, Halo
from ._requests import ANY, Message, Request, wait_all, wait_any
from ._start import from_mpi4py, init
from ._worker import CacheStats, Worker

__version__: str = _native.VERSION

HAS_MPI: bool = _native.HAS_MPI
"""Whether this build runs under mpirun, and so on several nodes."""

__all__ = [
    "ANY",
    "HAS_MPI",
    "CacheStats",
    "Communicator",
    "DeviceError",
    "Error",
    "Grid",
    "Halo",
    "InvalidArgumentError",
    "Message",
    "MismatchError",
    "MpiError",
    "OutOfMemoryError",
    "PeerFailedError",
    "PeerLeftError",
    "Request",
    "TimeoutError",
    "UnavailableError",
    "Worker",
    "from_mpi4py",
    "init",
    "wait_all",
    "wait_any",
]
