"""Times the Python package beside its peers, by the method and in the JSON of `allcomm bench`.

    mpirun -n 8 python3 from_python.py SECONDS numpy
    python3 -m allcomm -n 4 from_python.py SECONDS gloo (cpu | cuda)
    python3 -m allcomm -n 4 from_python.py SECONDS ddp (cpu | cuda) BATCH...

`numpy` is an all-reduce beside mpi4py's, and `gloo` is `dist.all_reduce` on both back ends. `ddp`
is a whole training step of a model of 25 million parameters, with that batch on each rank.
"""

import copy
import importlib
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import allcomm
import numpy as np

SIZES = [8, 1 << 10, 32 << 10, 1 << 20, 8 << 20, 64 << 20]
BURST = 20
Row = dict[str, Any]


def medians(world: allcomm.Communicator, turn: Callable[[int, int], float]) -> list[float]:
    """Of the slowest rank, in microseconds. `turn` times our side, 0, or the peer's, 1."""
    times: list[float] = []
    start = time.monotonic()
    while len(times) < 12 or world.broadcast_object(time.monotonic() < start + 2 * SECONDS):
        times += [turn(side, len(times) + side) for side in (0, 1)]
    slowest = world.all_reduce(np.array(times), "max") * 1e6
    return [statistics.median(slowest[2 + side :: 2]) for side in (0, 1)]


def row(name: str, size: int, peer: str, times: list[float]) -> Row:
    peers = [{"name": peer, "time_us": times[1]}]
    return {"collective": name, "bytes": size, "time_us": times[0], "peers": peers}


def all_reduces(
    world: allcomm.Communicator,
    peer: str,
    calls: list[Callable[[Any], object]],
    ramp: Callable[[int], Any],
    settle: Callable[[], object],
) -> Iterator[Row]:
    """In place, one by one and then back to back. `ramp` makes an array of 0, 1, 2 and so on."""
    bursts = [(size, "all-reduce back to back", BURST) for size in SIZES[:3]]
    for size, name, count in [(size, "all-reduce", 1) for size in SIZES] + bursts:
        base = ramp(count * size // 8).reshape(count, -1)
        values = base + 0
        arrays = list(values)

        def turn(side: int, first: int, held: Any = (base, values, arrays)) -> float:
            (base, values, arrays), call = held, calls[side]
            values[...] = base
            values += first + world.rank
            settle()
            world.barrier()
            start = time.perf_counter()
            for array in arrays:
                call(array)
            settle()
            elapsed = time.perf_counter() - start
            world.barrier()
            values /= world.size
            values -= first + (world.size - 1) / 2
            assert (values == base).all(), "wrong result"
            return elapsed / len(arrays)

        yield row(name, size, peer, medians(world, turn))


def beside_mpi4py() -> tuple[allcomm.Communicator, Iterator[Row]]:
    # Its fastest setting, and ours needs no other.
    importlib.import_module("mpi4py").rc.thread_level = "single"
    mpi = importlib.import_module("mpi4py.MPI")
    world, allreduce, here = (
        allcomm.from_mpi4py(mpi.COMM_WORLD),
        mpi.COMM_WORLD.Allreduce,
        mpi.IN_PLACE,
    )
    calls = [lambda array: world.all_reduce(array), lambda array: allreduce(here, array)]
    return world, all_reduces(world, "mpi4py", calls, lambda n: np.arange(float(n)), list)


def beside_gloo(
    what: str, device: str, *batches: str
) -> tuple[allcomm.Communicator, Iterator[Row]]:
    importlib.import_module("allcomm.torch")
    torch, world = importlib.import_module("torch"), allcomm.init()
    dist, nn = torch.distributed, torch.nn
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("allcomm")
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    settle = torch.cuda.synchronize if device == "cuda" else list

    def steps(batch: int) -> Row:
        layers = [each for _ in range(6) for each in (nn.Linear(2048, 2048), nn.ReLU())]
        fresh, wrap = nn.Sequential(*layers[:-1]).to(device), nn.parallel.DistributedDataParallel
        models = [wrap(copy.deepcopy(fresh), process_group=group) for group in groups]
        optimizers = [torch.optim.SGD(model.parameters(), lr=1.0) for model in models]
        losses: list[float] = []

        def turn(side: int, number: int) -> float:
            torch.manual_seed(number // 2 * world.size + world.rank)
            inputs = torch.rand(batch, 2048, device=device)
            settle()
            world.barrier()
            start = time.perf_counter()
            optimizers[side].zero_grad()
            loss = nn.functional.mse_loss(models[side](inputs), inputs)
            loss.backward()
            optimizers[side].step()
            settle()
            elapsed = time.perf_counter() - start
            losses.append(loss.item())
            assert side == 0 or math.isclose(*losses[-2:], rel_tol=1e-5), "the losses differ"
            return elapsed

        return row(f"training step, batch of {batch}", 0, "gloo", medians(world, turn))

    if what == "ddp":
        return world, (steps(int(batch)) for batch in batches)
    calls: Any = [lambda tensor, it=group: dist.all_reduce(tensor, group=it) for group in groups]

    def ramp(length: int) -> Any:
        return torch.arange(length, dtype=torch.float64, device=device)

    return world, all_reduces(world, "gloo", calls, ramp, settle)


SECONDS = float(sys.argv[1])
world, rows = beside_mpi4py() if sys.argv[2] == "numpy" else beside_gloo(*sys.argv[2:])
report = json.dumps({"rows": list(rows)})
if world.rank == 0:
    print(report)
