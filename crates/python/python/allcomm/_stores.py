"""How the ranks of one node find each other: each puts its address in a key-value store."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from . import _native
from ._errors import Error, PeerLeftError, TimeoutError, UnavailableError
from ._supervisor import ended_key, record

BUILD_WITH_MPI = (
    "build allcomm against the site's MPI, with `pip install --config-settings "
    "build-args=--features=mpi` and the folder crates/python of its source"
)

_LONGEST_PAUSE = 0.05

# A pause between polls is this fraction of the wait so far, so it adds little to a short wait.
_PAUSE_FRACTION = 1 / 8

# Looking for the cause of a wait takes a question to the store for each rank.
_SECONDS_BETWEEN_LOOKS = 0.25


def pause(waited: float, longest: float) -> None:
    """Sleeps between two polls, after `waited` seconds of them, for at most `longest` seconds."""
    time.sleep(min(waited * _PAUSE_FRACTION, longest))


class Store(Protocol):
    """The part of PyTorch's stores that is needed."""

    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...


class Log:
    """The store of `python -m allcomm`: a file to which each entry is appended in one write."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._entries: dict[str, bytes] = {}
        self._offset = 0

    def set(self, key: str, value: str) -> None:
        with open(self._path, "ab", buffering=0) as file:
            file.write(record(key, value))

    def get(self, key: str) -> bytes:
        return self._entries[key]

    def check(self, keys: list[str]) -> bool:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            # What follows the last newline is still being written.
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            key, _, value = line.partition(b" ")
            self._entries[key.decode()] = value
            self._offset += len(line) + 1
        return all(key in self._entries for key in keys)


@dataclass
class Meeting:
    """The `members` of a group, which meet in a `store` under one `name`.

    The members, and this process's `rank` among them, are given by their ranks in the world.
    """

    store: Store
    name: str
    rank: int
    members: Sequence[int]
    timeout: float

    def join(self, settings: _native.Settings) -> _native.Handle:
        listener = _native.Listener()
        texts = self.all_gather("address", listener.address().hex())
        return connect(listener, [bytes.fromhex(text) for text in texts], self.members, settings)

    def all_gather(self, topic: str, value: str) -> list[str]:
        """Returns each member's value. It polls, so Ctrl-C works and errors name the absent."""
        keys = {member: f"{self.name}-{topic}-{member}" for member in self.members}
        self.store.set(keys[self.rank], value)
        start = time.monotonic()
        next_look = min(_SECONDS_BETWEEN_LOOKS, self.timeout)
        while not self.store.check(list(keys.values())):
            waited = time.monotonic() - start
            if waited > next_look:
                next_look = min(waited + _SECONDS_BETWEEN_LOOKS, self.timeout)
                if error := self._why_give_up(keys, waited):
                    _native.note_failure(str(error))
                    raise error
            pause(waited, _LONGEST_PAUSE)
        return [self.store.get(key).decode() for key in keys.values()]

    def _why_give_up(self, keys: dict[int, str], waited: float) -> Error | None:
        """Returns why the wait for the `keys` must end, if it must."""
        absent = [member for member, key in keys.items() if not self.store.check([key])]
        for member in absent:
            error = self.why_absent(member)
            # It may have come since it was found absent.
            if error and not self.store.check([keys[member]]):
                return error
        return self.timed_out(absent) if absent and waited > self.timeout else None

    def why_absent(self, member: int) -> Error | None:
        """Returns the reason why an absent member will never come, if one is known."""
        if self.store.check([ended_key(member)]):
            return PeerLeftError(f"init: rank {member} has exited without calling it", [member])
        return None

    def timed_out(self, absent: list[int]) -> Error:
        message = f"init: gave up after {self.timeout:g}s of waiting for ranks {absent}"
        return TimeoutError(message, absent)


def connect(
    listener: _native.Listener,
    addresses: list[bytes],
    members: Sequence[int],
    settings: _native.Settings,
) -> _native.Handle:
    """Joins the `members` at those addresses. On several nodes it raises `UnavailableError`."""
    far = [members[index] for index in listener.out_of_reach(addresses)]
    if far:
        way = "start" if _native.HAS_MPI else f"{BUILD_WITH_MPI}, and start"
        message = (
            f"init: ranks {far} are on other nodes, which needs MPI; {way} each rank with mpirun "
            "or srun, with no other launcher such as torchrun in between"
        )
        raise UnavailableError(message, far)
    return listener.join(addresses, list(members), settings)
