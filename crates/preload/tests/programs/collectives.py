"""The collectives from mpi4py, on NumPy arrays or, with `gpu`, on CuPy's."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
IN_PLACE = MPI.IN_PLACE

# Each gets a source and a destination of `size` rows, and returns the part that has a result.
CALLS: list[Callable[[Any, Any], Any]] = [
    lambda a, b: world.Allreduce(a, b) or b,
    lambda a, b: world.Allreduce(IN_PLACE, a, MPI.MAX) or a,
    lambda a, b: world.Reduce(a, b if rank == 1 else None, root=1) or b,
    lambda a, b: world.Reduce_scatter_block(a, b[0]) or b[0],
    lambda a, b: world.Reduce_scatter_block(IN_PLACE, a) or a[0],
    lambda a, b: world.Allgather(a[0], b) or b,
    lambda a, b: world.Allgather(IN_PLACE, a) or a,
    lambda a, b: world.Alltoall(a, b) or b,
    lambda a, b: world.Alltoall(IN_PLACE, a) or a,
    lambda a, b: world.Bcast(a, root=size - 1) or a,
]


def results(source: Callable[[Any], Any], destination: Callable[[Any], Any]) -> list[float]:
    sums = []
    for length in (1, 100_003):
        for dtype in (np.float64, np.int32):
            values = (np.arange(size * length) * (rank + 3) % 11).astype(dtype).reshape(size, -1)
            for call in CALLS:
                result = call(source(values), destination(np.zeros_like(values)))
                flat = (result.get() if hasattr(result, "get") else result).ravel()
                sums.append(float(flat @ (np.arange(flat.size) % 13.0 + 1)))
    return sums


expected = results(np.array, np.array)
if sys.argv[1:] == ["gpu"]:
    import cupy

    by_rank = cupy.array if rank % 2 else np.array
    for places in [(cupy.array, cupy.array), (cupy.array, np.array), (by_rank, by_rank)]:
        if results(*places) != expected:
            print(f"rank {rank}: wrong results with {places}", flush=True)
            world.Abort(1)
    alone = cupy.zeros(3)
    MPI.COMM_SELF.Allreduce(cupy.ones(3), alone)
    if float(alone.sum()) != 3:
        world.Abort(2)

everyone = np.empty((size, len(expected)))
world.Gather(np.array(expected), everyone)
if rank == 0:
    print(everyone.tolist(), f"calls {len(expected)}", sep="\n")
