"""`allcomm.join`, for processes that some other scheduler has started."""

import multiprocessing
import os
import pickle
import socket
import sys
from collections.abc import Callable
from typing import Any

import allcomm
import pytest
from ranks import fails_at_exit, finish, on_ranks, start

# An address begins with a byte for the build, and the node's number. Then comes its socket's name.
SOCKET_NAME = slice(17, 33)


def work(rank: int, inboxes: list[Any]) -> None:
    def all_gather(address: bytes) -> list[bytes]:
        for inbox in inboxes:
            inbox.put((rank, address))
        return [address for _, address in sorted(inboxes[rank].get() for _ in inboxes)]

    world = allcomm.join(rank, len(inboxes), all_gather, timeout=60)
    assert world.all_gather_object(rank) == [0, 1, 2]


def test_processes_join_through_queues() -> None:
    finish(start([sys.executable, __file__]))


@on_ranks(2)
def test_another_communicator_can_swap_the_addresses(world: allcomm.Communicator) -> None:
    reversed_world = allcomm.join(1 - world.rank, 2, lambda own: world.all_gather_object(own)[::-1])
    assert reversed_world.all_gather_object(world.rank) == [1, 0]


@pytest.mark.parametrize(
    ("rank", "all_gather", "words"),
    [
        (2, list, "no rank 2 among 2"),
        (-1, list, "no rank -1 among 2"),
        (0, lambda own: [own], "1 values for 2 ranks"),
        (0, lambda own: [b"other", own], "in rank order"),
        (0, lambda own: None, "must return a list"),
        (0, lambda own: [own, own.hex()], "must return a list"),
    ],
)
def test_a_mistake_is_named(rank: int, all_gather: Callable[[bytes], Any], words: str) -> None:
    with pytest.raises(allcomm.InvalidArgumentError, match=words):
        allcomm.join(rank, 2, all_gather)


def test_an_exception_in_all_gather_is_passed_on() -> None:
    with pytest.raises(KeyError):
        allcomm.join(0, 2, lambda own: {}[own])
    assert allcomm.join(0, 1, lambda own: [own]).size == 1


def test_a_rank_of_another_build_is_named() -> None:
    with pytest.raises(allcomm.MismatchError, match="rank 1.*the same build") as raised:
        allcomm.join(0, 2, lambda own: [own, bytes([own[0] + 1]) + own[1:]])
    assert pickle.loads(pickle.dumps(raised.value)).ranks == (1,)


def join_with_a_stranger() -> None:
    """Waits for a rank 1, for which only another user's process tries to stand in."""
    stranger = socket.socket(socket.AF_UNIX)

    def all_gather(own: bytes) -> list[bytes]:
        os.seteuid(65534)
        stranger.connect(f"\0allcomm-{int.from_bytes(own[SOCKET_NAME], 'little'):032x}")
        os.seteuid(0)
        stranger.send((1).to_bytes(4, "little"))
        return [own, own.replace(own[SOCKET_NAME], os.urandom(16))]

    with pytest.raises(allcomm.TimeoutError, match="rank 1 to connect"):
        allcomm.join(0, 2, all_gather, timeout=0.2)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_users_process_does_not_get_in() -> None:
    fails_at_exit(1, "import test_join; test_join.join_with_a_stranger()", "rank 1 to connect")


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    inboxes = [context.Queue() for _ in range(3)]
    processes = [context.Process(target=work, args=(rank, inboxes)) for rank in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
