"""The groups of torch.distributed: how they form, the order of their calls, and their end."""

import random
import time
from datetime import timedelta

import allcomm
import pytest
from ranks import on_ranks, run
from test_torch import DEVICE, dist, join, torch

JOIN = "from test_torch import *\njoin()\n"


@on_ranks(4, fails_with="new_group")
def test_only_ranks_with_the_same_list_form_a_group(world: allcomm.Communicator) -> None:
    join()
    half = dist.new_group([0, 2] if world.rank % 2 == 0 else [1, 3])
    dist.all_reduce(total := torch.tensor(world.rank), group=half)
    assert total == (4 if world.rank % 2 else 2)
    upper = dist.new_group([1, 2, 3])
    if world.rank:
        with pytest.raises(allcomm.MismatchError, match="rank 2 is world rank 3") as raised:
            dist.all_reduce(torch.ones(1 + (world.rank == 3)), group=upper)
        assert raised.value.ranks == (3,)
    with pytest.raises(allcomm.MismatchError, match=r"passed \[\d, \d\], rank \d passed"):
        dist.new_group([world.rank, (world.rank + 1) % 4])


@on_ranks(2, fails_with="gave up")
def test_a_group_and_a_barrier_keep_their_timeouts(world: allcomm.Communicator) -> None:
    join()
    patient = dist.new_group()
    hasty = dist.new_group(timeout=timedelta(seconds=5))
    options = dist.BarrierOptions()
    options.timeout = timedelta(seconds=0.5)
    if world.rank == 0:
        with pytest.raises(TimeoutError, match="timed out"):
            (work := dist.barrier(hasty, async_op=True)).wait(timedelta(seconds=0.01))
        with pytest.raises(allcomm.TimeoutError, match="500ms.*rank 1"):
            patient.barrier(options).wait()
        with pytest.raises(allcomm.TimeoutError, match="5s.*rank 1"):
            work.wait()


@on_ranks(2)
def test_gpu_calls_of_all_groups_run_in_the_programs_order(world: allcomm.Communicator) -> None:
    from allcomm.torch import _order, _tensors

    join()
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group()]
    made, all_reduce, push = [], _tensors.all_reduce, _order.Lane.push
    delays, choices = random.Random(world.rank), random.Random(7)

    def late(world: allcomm.Communicator, tensor: object, op: object) -> None:
        time.sleep(delays.random() / 500)
        made.append(len(tensor))
        all_reduce(world, tensor, op)

    _tensors.all_reduce = late
    if DEVICE == "cpu":
        _order.Lane.push = lambda lane, _, run: push(lane, True, run)
    tensors, works = [torch.ones(length) for length in range(1, 61)], []
    for tensor in tensors:
        is_async = choices.random() < 0.8 or DEVICE == "cpu"
        works.append(dist.all_reduce(tensor, group=choices.choice(groups), async_op=is_async))
    assert all(work.wait() for work in works if work)
    assert made == list(range(1, 61)) and all((tensor == 2).all() for tensor in tensors)

    # A callback's call comes straight after its future's, though it is in another group.
    def follow(_: object) -> None:
        dist.all_reduce(tensors[1], group=groups[1])

    made.clear()
    first = dist.all_reduce(tensors[0], async_op=True)
    world.rank and first.wait()
    followed = first.get_future().then(follow)
    dist.all_reduce(tensors[2], group=groups[1], async_op=True).wait()
    followed.wait()
    assert made == [1, 2, 3]


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@on_ranks(2)
def test_a_barrier_waits_for_every_ranks_gpu(world: allcomm.Communicator) -> None:
    join()
    dist.all_reduce(torch.ones(1))
    for is_async in (False, True):
        if world.rank:
            torch.cuda._sleep(1_000_000_000)
        done = torch.cuda.current_stream().record_event()
        work = dist.barrier(async_op=is_async)
        assert not is_async or work.wait()
        assert done.query()


def test_an_exit_does_not_hang_on_a_call_that_is_under_way() -> None:
    code = """if world.rank: time.sleep(1000)
dist.all_reduce(torch.ones(1), async_op=True)
sys.exit(3)"""
    assert "rank 0 exited with status 3" in run(2, JOIN + code, succeeds=False)[1]


def test_a_call_that_is_never_waited_for_is_made_or_fails_the_job() -> None:
    code = """x = torch.full([1 + world.rank * {}], world.rank)
time.sleep(0.5 * world.rank)
work = dist.broadcast(x, 0, async_op=True)
if world.rank and len(x) == 1: assert work.wait() and x == 0"""
    run(2, JOIN + code.format(0))
    assert "never waited for" in run(2, JOIN + code.format(1), succeeds=False)[1]


def test_workers_that_another_launcher_has_started_are_not_mpis_ranks(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    from allcomm.torch._joining import _are_mpi_ranks

    monkeypatch.setattr(allcomm._native, "HAS_MPI", True)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert _are_mpi_ranks(2) and not _are_mpi_ranks(8)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert not _are_mpi_ranks(2)
