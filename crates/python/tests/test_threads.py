"""Threads never get each other's results."""

import threading
from concurrent.futures import ThreadPoolExecutor

import allcomm
import numpy as np
import pytest
from ranks import finish, launcher, on_ranks, start


def on_a_thread(body: object, *arguments: object) -> object:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(body, *arguments).result()


def test_two_threads_that_call_init_get_errors_and_no_sums() -> None:
    code = """
import allcomm, os, threading
first_is_done = threading.Event()
def work(value):
    if value % 2 == int(os.environ["RANK"]):
        first_is_done.wait()
    try:
        print("sum", allcomm.init().all_reduce_scalar(value), flush=True)
    except allcomm.Error as error:
        print(error, flush=True)
    first_is_done.set()
for value in (1, 100):
    threading.Thread(target=work, args=[value]).start()
"""
    out, err = finish(start([*launcher(2), "-c", code]), succeeds=False)
    assert "sum" not in out and "the same thread" in out and "have both called it" in err


def test_one_thread_other_than_the_main_one_can_be_the_rank() -> None:
    code = """
import allcomm, os, threading
def work():
    print(allcomm.init().all_reduce_scalar(1), end="")
threading.Thread(target=work, name=f"worker-{os.getpid()}").start()
"""
    assert finish(start([*launcher(2), "-c", code])).stdout == "22"


@on_ranks(2, fails_with="a second thread")
def test_a_collective_from_another_thread_is_refused(world: allcomm.Communicator) -> None:
    field = np.zeros(4)
    shared = world.duplicate()
    halo = allcomm.Grid(world.duplicate(), [4], True).halo()
    shared.barrier()
    halo.exchange(field)
    for call in (lambda: halo.exchange(field), shared.barrier, lambda: world.all_reduce_scalar(1)):
        with pytest.raises(allcomm.InvalidArgumentError, match="claim"):
            on_a_thread(call)
    with pytest.raises(allcomm.Error, match="second thread"):
        world.barrier()


@on_ranks(2)
def test_threads_have_duplicates_or_take_turns(world: allcomm.Communicator) -> None:
    def sums(own: allcomm.Communicator, value: int) -> set[int]:
        return {own.all_reduce_scalar(value) for _ in range(100)}

    with ThreadPoolExecutor(2) as pool:
        duplicates = [world.duplicate(), world.duplicate()]
        assert list(pool.map(sums, duplicates, [1, 100])) == [{2}, {200}]
    halo = allcomm.Grid(world, [4], True).halo()

    def take_turn() -> list[float]:
        world.claim()
        field = np.full(4, world.all_reduce_scalar(1.0) + world.rank)
        halo.exchange(field)
        return field.tolist()

    expected = [3 - world.rank, 2 + world.rank, 2 + world.rank, 3 - world.rank]
    assert take_turn() == on_a_thread(take_turn) == take_turn() == expected


@on_ranks(2)
def test_threads_that_receive_objects_lose_none(world: allcomm.Communicator) -> None:
    objects = ["x" * (number * 37 % 5000) for number in range(2000)]
    if world.rank:
        for each in objects:
            world.send_object(each, 0)
    else:
        together = threading.Barrier(4)

        def take(_: int) -> list[str]:
            together.wait()
            return [world.receive_object(1)[0] for _ in range(len(objects) // 4)]

        with ThreadPoolExecutor(4) as pool:
            assert sorted(sum(pool.map(take, range(4)), [])) == sorted(objects)
    world.barrier()


@pytest.mark.parametrize("mistake", ["starts again", "finishes another"])
def test_ghosts_never_reach_another_field(mistake: str) -> None:
    code = f"""
import allcomm, numpy, os
world = allcomm.init()
halo = allcomm.Grid(world, [4], True).halo()
a = numpy.full(4, 1.0)
b = numpy.full(4, 2.0)
try:
    halo.start_exchange(b)
    if {mistake == "starts again"}:
        halo.start_exchange(a)
        halo.finish(b)
    else:
        halo.finish(a)
except allcomm.Error:
    os.write(1, b"%r %r\\n" % (a.tolist(), b.tolist()))
raise SystemExit(3)
"""
    out, _ = finish(start([*launcher(2), "-c", code]), succeeds=False)
    assert set(out.splitlines()) == {f"{[1.0] * 4} {[2.0] * 4}"}
