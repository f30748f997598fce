"""PyTorch on several hosts, with a torchrun agent on each. The workers run this file too."""

import copy
import itertools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import allcomm
import pytest
from hosts import INTERFACE, Hosts, make_hosts
from ranks import finish
from test_torch import DEVICE, collectives, dist, join, nn, torch, train

PORT = 29500

# A wait that only this timeout could end would fail a test by its kind of error.
NO_HURRY = {"ALLCOMM_TIMEOUT": "200s", "ALLCOMM_LINK_TIMEOUT": "4s"}

SECONDS_TO_NOTICE = 20

Agents = list[subprocess.Popen[str]]


def start_agents(
    hosts: Hosts,
    workers: list[int],
    body: Callable[[], None],
    *,
    restarts: int = 0,
    **variables: str,
) -> Agents:
    """Starts an agent on each host, with so many `workers`, which each call the `body`."""
    agents = []
    for host, count in enumerate(workers):
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes", len(workers)]
        command += ["--nproc-per-node", count, "--local-addr", hosts.address(host)]
        if restarts:
            command += ["--max-restarts", restarts, "--rdzv-backend=c10d", "--rdzv-id=job"]
            command += [f"--rdzv-endpoint={hosts.address(0)}:{PORT}"]
            command += [f"--rdzv-conf=is_host={host == 0}"]
        else:
            command += ["--node-rank", host, "--master-addr", hosts.address(0)]
            command += ["--master-port", PORT]
        command += [__file__, body.__name__]
        variables = {"TEST_DEVICE": "cpu", "ALLCOMM_DEVICE_ROUTE": "auto", **variables}
        agents.append(hosts.start(host, command, OMP_NUM_THREADS="1", **variables))
    return agents


def say(*words: object) -> None:
    """Prints a line in one piece, since other workers print too."""
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


def routes_of(group: object) -> list[str]:
    return sorted(allcomm.torch._backend_of(group, "test")._world.stats())


def train_as_one_process_does() -> None:
    torch.manual_seed(0)
    fresh = nn.Sequential(nn.Linear(7, 512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 3))
    batches = torch.randn(4, dist.get_world_size(), 5, 7)
    alone = copy.deepcopy(fresh)
    train(alone, batches)
    ddp = nn.parallel.DistributedDataParallel(fresh, bucket_cap_mb=0.5)
    train(ddp, batches[:, dist.get_rank()])
    torch.testing.assert_close(list(ddp.parameters()), list(alone.parameters()))


def train_and_use_groups() -> None:
    world = allcomm.init()
    join()
    train_as_one_process_does()
    # On 2 hosts the first group is inside one, and the second is on both. Neither has rank 0.
    for members in ([2, 3], [1, 3]):
        group = dist.new_group(members)
        if world.rank in members:
            collectives(group, torch.float32, is_async=True)
    assert "UCX" in world.info()
    say(world.node_count, *routes_of(dist.group.WORLD))
    dist.destroy_process_group()


@pytest.mark.parametrize(("workers", "route"), [([2, 2], "shm+mpi"), ([1, 1, 1, 1], "mpi")])
def test_ddp_and_groups_work_over_ucx(workers: list[int], route: str) -> None:
    with make_hosts(len(workers)) as hosts:
        agents = start_agents(hosts, workers, train_and_use_groups)
        for agent, count in zip(agents, workers, strict=True):
            assert finish(agent).stdout == f"{len(workers)} {route}\n" * count


def train_on_a_gpu() -> None:
    join(device_id=torch.device("cuda", 0))
    train_as_one_process_does()
    say(*routes_of(dist.group.WORLD))
    dist.destroy_process_group()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_ddp_works_on_nccl_under_two_agents() -> None:
    nccl = {"ALLCOMM_DEVICE_ROUTE": "nccl", "NCCL_SOCKET_IFNAME": INTERFACE, "NCCL_IB_DISABLE": "1"}
    with make_hosts(2) as hosts:
        for agent in start_agents(hosts, [1, 1], train_on_a_gpu, TEST_DEVICE="cuda", **nccl):
            assert "nccl" in finish(agent).stdout.split()


class Stalling(torch.utils.data.IterableDataset):
    """Gives one batch and then never another, so a loader's child can't see its parent die."""

    def __iter__(self) -> object:
        yield os.getpid()
        time.sleep(1000)


def train_until_a_fault() -> None:
    """Prints its own and its loader's process ids once it trains, and then the error."""
    join()
    loader = torch.utils.data.DataLoader(Stalling(), num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    loader_pid = next(batches).item()
    ddp = nn.parallel.DistributedDataParallel(nn.Linear(512, 512))
    train(ddp, torch.ones(2, 512))
    say(os.getpid(), loader_pid)
    try:
        train(ddp, itertools.repeat(torch.ones(512)))
    except RuntimeError as error:
        say(repr(str(error)))
        # The loader's child would keep the agent's pipes open.
        os.kill(loader_pid, signal.SIGKILL)
        raise


@pytest.mark.parametrize(
    ("count", "fault"), [(2, "node"), (4, "node"), (2, "link"), (4, "link"), (2, "rank")]
)
def test_a_fault_ends_the_training_on_the_other_hosts(count: int, fault: str) -> None:
    last = count - 1
    with make_hosts(count) as hosts:
        agents = start_agents(hosts, [1] * count, train_until_a_fault, **NO_HURRY)
        ready = [agent.stdout.readline() or finish(agent) for agent in agents]
        victim, its_loader = map(int, ready[last].split())
        began = time.monotonic()
        if fault == "node":
            hosts.kill(last)
        elif fault == "link":
            hosts.cut(last)
        else:
            # The agent is stopped first, or it would end the loader's child with the rank's group.
            agents[last].send_signal(signal.SIGSTOP)
            os.kill(victim, signal.SIGKILL)
        for agent in agents[:last]:
            error = agent.stdout.readline()
            assert f"rank {last}" in error and "gave up" not in error, error
        assert time.monotonic() - began < SECONDS_TO_NOTICE
        if fault == "rank":
            assert "sleeping" in Path(f"/proc/{its_loader}/status").read_text()
        for agent in agents[:last]:
            finish(agent, succeeds=False)


def fail_once_and_then_train() -> None:
    marker = Path(os.environ["MARKER"])
    is_first_attempt = not marker.exists()
    world = allcomm.init()
    join()
    dist.barrier(dist.new_group())
    if is_first_attempt:
        if world.rank == 1:
            marker.touch()
            os._exit(1)
        # An agent that restarts healthy workers doesn't count that as a restart.
        time.sleep(1000)
    train_as_one_process_does()
    say(os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.destroy_process_group()


def test_ranks_meet_again_though_their_agents_count_restarts_differently(tmp_path: Path) -> None:
    marker = str(tmp_path / "failed")
    with make_hosts(2) as hosts:
        agents = start_agents(hosts, [1, 1], fail_once_and_then_train, restarts=1, MARKER=marker)
        assert sorted(finish(agent).stdout for agent in agents) == ["0\n", "1\n"]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
