"""How the ranks of one node find each other: each puts its address in a key-value store."""

import os
import time
from pathlib import Path
from typing import Protocol

from . import _native
from ._errors import TimeoutError, UnavailableError

BUILD_WITH_MPI = (
    "build allcomm against the site's MPI, with `pip install --config-settings "
    "build-args=--features=mpi` and the folder crates/python of its source"
)

_DEFAULT_TIMEOUT = 1800.0


class Store(Protocol):
    """The part of PyTorch's stores that is needed."""

    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...


class Folder:
    """A store in a folder that only its user can read."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def set(self, key: str, value: str) -> None:
        draft = self._path / f"{key}.{os.getpid()}"
        draft.write_text(value)
        draft.replace(self._path / key)

    def get(self, key: str) -> bytes:
        return (self._path / key).read_bytes()

    def check(self, keys: list[str]) -> bool:
        return all((self._path / key).exists() for key in keys)


def all_gather(
    store: Store, name: str, place: tuple[int, int], value: str, timeout: float | None
) -> list[str]:
    """Every rank's value. It polls, so that Ctrl-C works and a timeout can name the absent."""
    (rank, size), start = place, time.monotonic()
    keys, limit = [f"{name}-{other}" for other in range(size)], timeout or _DEFAULT_TIMEOUT
    store.set(keys[rank], value)
    while not store.check(keys):
        waited = time.monotonic() - start
        if waited > limit and (absent := [r for r in range(size) if not store.check([keys[r]])]):
            message = f"init: gave up after {limit:g}s of waiting for ranks {absent}"
            raise TimeoutError(message, absent)
        time.sleep(min(waited / 8, 0.05))
    return [store.get(key).decode() for key in keys]


def join(
    store: Store,
    name: str,
    place: tuple[int, int],
    settings: _native.Settings,
    timeout: float | None,
) -> _native.Handle:
    """The ranks that meet in the store under `name`."""
    listener = _native.Listener()
    texts = all_gather(store, name, place, listener.address().hex(), timeout)
    return connect(listener, [bytes.fromhex(text) for text in texts], settings)


def connect(
    listener: _native.Listener, addresses: list[bytes], settings: _native.Settings
) -> _native.Handle:
    """The ranks at those addresses. Raises `UnavailableError` if they are on several nodes."""
    if far := listener.out_of_reach(addresses):
        way = "start" if _native.HAS_MPI else f"{BUILD_WITH_MPI}, and start"
        message = (
            f"init: ranks {far} are on other nodes, which needs MPI; {way} the job with mpirun"
        )
        raise UnavailableError(message, far)
    return listener.join(addresses, settings)
