"""Times the Python package beside its peers, by the method and in the JSON of `allcomm bench`.

    mpirun -n 8 python3 from_python.py SECONDS numpy
    python3 -m allcomm -n 4 from_python.py SECONDS gloo (cpu | cuda)
    python3 -m allcomm -n 4 from_python.py SECONDS ddp (cpu | cuda) BATCH...
    torchrun --nnodes 2 ... from_python.py SECONDS nodes

`numpy` is an all-reduce beside mpi4py's, and `gloo` is `dist.all_reduce` on both back ends. `ddp`
is a whole training step of a model of 25 million parameters, with that batch on each rank.
`nodes` is a short and a long all-reduce and one training step, on the CPU. On several nodes,
GLOO_SOCKET_IFNAME must name the interface between them.
"""

import copy
import importlib
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import allcomm
import numpy as np

SHORT_SIZES = [8, 1 << 10, 32 << 10]
SIZES = [*SHORT_SIZES, 1 << 20, 8 << 20, 64 << 20]
# These are what `nodes` measures.
SIZES_ON_NODES = [1 << 10, 64 << 20]
BATCH_ON_NODES = 32
ELEMENT_BYTES = 8
# So many calls are made back to back.
BURST = 20
# Each side gets at least so many turns, of which the first only warms up.
MIN_TURNS = 6
# The model has so many linear layers, each of this width.
LAYERS = 6
WIDTH = 2048

Row = dict[str, Any]
# A turn times one side once. It takes the number of the round, and returns seconds.
Turn = Callable[[int], float]
# An all-reduce in place.
AllReduce = Callable[[Any], object]


def do_nothing() -> None:
    pass


@dataclass
class Comparison:
    """Times allcomm and one peer in turns."""

    world: allcomm.Communicator
    peer: str
    seconds_for_each: float
    # Waits until the device that holds the arrays has done its work.
    synchronize: Callable[[], object] = do_nothing

    def row(self, name: str, size: int, ours: Turn, theirs: Turn) -> Row:
        """Gives the two sides turns until the time is up, and reports their medians."""
        our_times: list[float] = []
        their_times: list[float] = []
        deadline = time.monotonic() + 2 * self.seconds_for_each
        # Rank 0's clock decides for all.
        while len(our_times) < MIN_TURNS or self.world.broadcast_object(
            time.monotonic() < deadline
        ):
            round_number = len(our_times)
            our_times.append(ours(round_number))
            their_times.append(theirs(round_number))
        our_us = self.median_us(our_times)
        peers = [{"name": self.peer, "time_us": self.median_us(their_times)}]
        return {"collective": name, "bytes": size, "time_us": our_us, "peers": peers}

    def median_us(self, times: list[float]) -> float:
        """The median of the slowest rank's times, without the warm-up."""
        slowest = self.world.all_reduce(np.array(times[1:]), "max")
        return float(statistics.median(slowest)) * 1e6

    def all_reduce_rows(
        self,
        ours: AllReduce,
        theirs: AllReduce,
        make_ramp: Callable[[int], Any],
        sizes: list[int],
        burst_sizes: list[int],
    ) -> list[Row]:
        """Times calls one by one, and then back to back. `make_ramp` gives 0, 1, 2 and so on."""

        def row(name: str, size: int, calls: int) -> Row:
            ramp = make_ramp(calls * size // ELEMENT_BYTES).reshape(calls, -1)
            arrays = Arrays(self, ramp)
            return self.row(name, size, lambda _: arrays.time(ours), lambda _: arrays.time(theirs))

        single = [row("all-reduce", size, calls=1) for size in sizes]
        bursts = [row("all-reduce back to back", size, calls=BURST) for size in burst_sizes]
        return single + bursts


class Arrays:
    """The arrays that both sides reduce: one for each row of `ramp`, with new values each turn."""

    def __init__(self, comparison: Comparison, ramp: Any) -> None:
        self.world = comparison.world
        self.synchronize = comparison.synchronize
        self.ramp = ramp
        # Adding zero copies an array of either library.
        self.values = ramp + 0
        self.rows = list(self.values)
        self.turns = 0

    def time(self, all_reduce: AllReduce) -> float:
        """Reduces each array, checks the results, and returns the seconds for one call."""
        self.turns += 1
        self.values[...] = self.ramp
        self.values += self.turns + self.world.rank
        self.synchronize()
        self.world.barrier()
        start = time.perf_counter()
        for array in self.rows:
            all_reduce(array)
        self.synchronize()
        elapsed = time.perf_counter() - start
        self.world.barrier()
        self.values /= self.world.size
        self.values -= self.turns + (self.world.size - 1) / 2
        assert (self.values == self.ramp).all(), "wrong result"
        return elapsed / len(self.rows)


def print_report(world: allcomm.Communicator, rows: list[Row]) -> None:
    if world.rank == 0:
        print(json.dumps({"rows": rows}))


def compare_with_mpi4py(seconds: float) -> None:
    # This is mpi4py's fastest setting, and allcomm needs no other.
    importlib.import_module("mpi4py").rc.thread_level = "single"
    mpi = importlib.import_module("mpi4py.MPI")
    world = allcomm.from_mpi4py(mpi.COMM_WORLD)
    # These are looked up once, outside the timed calls.
    mpi_all_reduce = mpi.COMM_WORLD.Allreduce
    in_place = mpi.IN_PLACE
    rows = Comparison(world, "mpi4py", seconds).all_reduce_rows(
        ours=lambda array: world.all_reduce(array),
        theirs=lambda array: mpi_all_reduce(in_place, array),
        make_ramp=lambda length: np.arange(length, dtype=np.float64),
        sizes=SIZES,
        burst_sizes=SHORT_SIZES,
    )
    print_report(world, rows)


class BesideGloo:
    """Two PyTorch groups of all ranks: one on allcomm, and one on Gloo."""

    def __init__(self, seconds: float, device: str) -> None:
        importlib.import_module("allcomm.torch")
        self.torch = importlib.import_module("torch")
        self.device = device
        self.world = allcomm.init()
        if self.world.node_count == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        elif "GLOO_SOCKET_IFNAME" not in os.environ:
            sys.exit("on several nodes, set GLOO_SOCKET_IFNAME to the interface between them")
        self.torch.distributed.init_process_group("allcomm")
        self.our_group = self.torch.distributed.group.WORLD
        self.gloo_group = self.torch.distributed.new_group(backend="gloo")
        synchronize = self.torch.cuda.synchronize if device == "cuda" else do_nothing
        self.comparison = Comparison(self.world, "gloo", seconds, synchronize)

    def all_reduce_rows(self, sizes: list[int], burst_sizes: list[int]) -> list[Row]:
        torch = self.torch
        all_reduce = torch.distributed.all_reduce
        return self.comparison.all_reduce_rows(
            ours=lambda tensor: all_reduce(tensor, group=self.our_group),
            theirs=lambda tensor: all_reduce(tensor, group=self.gloo_group),
            make_ramp=lambda length: torch.arange(length, dtype=torch.float64, device=self.device),
            sizes=sizes,
            burst_sizes=burst_sizes,
        )

    def training_row(self, batch: int) -> Row:
        """Times a training step of two copies of one model, whose losses must stay equal."""
        nn = self.torch.nn
        layers = [nn.Linear(WIDTH, WIDTH)]
        for _ in range(LAYERS - 1):
            layers += [nn.ReLU(), nn.Linear(WIDTH, WIDTH)]
        model = nn.Sequential(*layers).to(self.device)
        ours = Trainer(self, model, self.our_group, batch)
        theirs = Trainer(self, model, self.gloo_group, batch)

        def their_turn(round_number: int) -> float:
            elapsed = theirs.time_step(round_number)
            assert math.isclose(ours.loss, theirs.loss, rel_tol=1e-5), "the losses differ"
            return elapsed

        name = f"training step, batch of {batch}"
        return self.comparison.row(name, 0, ours.time_step, their_turn)


class Trainer:
    """Trains a copy of a model under `DistributedDataParallel`, on one group."""

    def __init__(self, job: BesideGloo, model: Any, group: Any, batch: int) -> None:
        self.job = job
        self.batch = batch
        distribute = job.torch.nn.parallel.DistributedDataParallel
        self.model = distribute(copy.deepcopy(model), process_group=group)
        self.optimizer = job.torch.optim.SGD(self.model.parameters(), lr=1.0)
        # The loss in the latest step.
        self.loss = math.nan

    def time_step(self, round_number: int) -> float:
        torch = self.job.torch
        world = self.job.world
        synchronize = self.job.comparison.synchronize
        # Both sides get the same inputs in a round.
        torch.manual_seed(round_number * world.size + world.rank)
        inputs = torch.rand(self.batch, WIDTH, device=self.job.device)
        synchronize()
        world.barrier()
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(self.model(inputs), inputs)
        loss.backward()
        self.optimizer.step()
        synchronize()
        elapsed = time.perf_counter() - start
        self.loss = loss.item()
        return elapsed


def main() -> None:
    match sys.argv[1:]:
        case [seconds, "numpy"]:
            compare_with_mpi4py(float(seconds))
        case [seconds, "gloo", device]:
            job = BesideGloo(float(seconds), device)
            print_report(job.world, job.all_reduce_rows(SIZES, SHORT_SIZES))
        case [seconds, "ddp", device, *batches]:
            job = BesideGloo(float(seconds), device)
            print_report(job.world, [job.training_row(int(batch)) for batch in batches])
        case [seconds, "nodes"]:
            job = BesideGloo(float(seconds), "cpu")
            rows = job.all_reduce_rows(SIZES_ON_NODES, burst_sizes=[])
            print_report(job.world, [*rows, job.training_row(BATCH_ON_NODES)])
        case _:
            sys.exit(__doc__)


main()
