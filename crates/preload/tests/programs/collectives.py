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


def messages(place: Callable[[Any], Any]) -> list[Any]:
    """The calls that reach MPI, or our host routes, through a mirror."""
    after, before = (rank + 1) % size, (rank - 1) % size
    mine = place(np.arange(12.0).reshape(4, 3) + rank)
    ring, started, total, prefix = (place(np.zeros((4, 3))) for _ in range(4))
    gathered, parts = place(np.zeros((size, 4, 3))), place(np.zeros(size * 12))
    world.Sendrecv(mine, after, recvbuf=ring, source=before)
    requests = [world.Irecv(started), world.Isend(mine, after), world.Iallreduce(mine, total)]
    MPI.Request.Waitall(requests)
    world.Scan(mine, prefix)
    world.Gather(mine, gathered, root=0)
    world.Allgatherv([mine, rank + 1], [parts, [other + 1 for other in range(size)]])
    column = MPI.DOUBLE.Create_vector(4, 1, 3).Commit()
    world.Bcast([mine, 1, column], root=0)
    return [it.tolist() for it in (ring, started, total, prefix, gathered, parts, mine)]


expected = results(np.array, np.array)
if sys.argv[1:] == ["gpu"]:
    import cupy

    by_rank = cupy.array if rank % 2 else np.array
    for places in [(cupy.array, cupy.array), (cupy.array, np.array), (by_rank, by_rank)]:
        if results(*places) != expected:
            print(f"rank {rank}: wrong results with {places}", flush=True)
            world.Abort(1)
    if messages(cupy.array) != messages(np.array):
        print(f"rank {rank}: wrong results in staged calls", flush=True)
        world.Abort(3)
    alone = cupy.zeros(3)
    MPI.COMM_SELF.Allreduce(cupy.ones(3), alone)
    if float(alone.sum()) != 3:
        world.Abort(2)

everyone = np.empty((size, len(expected)))
world.Igather(np.array(expected), everyone).Wait()
if rank == 0:
    print(everyone.tolist(), f"calls {len(expected)}", sep="\n")
