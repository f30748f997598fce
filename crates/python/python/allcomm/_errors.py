"""The exceptions, one for each kind of error."""

import builtins
from collections.abc import Iterable


class Error(RuntimeError):
    """Its message says what happened, where, and what to do. It blames its `ranks`, if any."""

    __module__ = "allcomm"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "allcomm"


class InvalidArgumentError(Error, ValueError):
    """This rank passed something that can't be right."""


class MismatchError(Error):
    """The ranks' calls or settings differ. No array was touched."""


class PeerFailedError(Error):
    """Another rank failed, and the message gives its cause."""


class PeerLeftError(Error):
    """A rank that this one was waiting for has closed its communicator, or ended."""


class TimeoutError(Error, builtins.TimeoutError):
    """The deadline passed while waiting for other ranks."""


class UnavailableError(Error):
    """A driver, library, GPU or route is not there."""


class OutOfMemoryError(Error):
    """Host or device memory ran out."""


class MpiError(Error):
    """MPI reported an error."""


class DeviceError(Error):
    """The CUDA driver or NCCL reported an error."""
