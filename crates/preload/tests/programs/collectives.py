"""The collectives from mpi4py, on NumPy arrays or, with `gpu`, on CuPy's."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank = world.rank
size = world.size

# An array is NumPy's or CuPy's, and a place copies one of NumPy's to the host or to the GPU.
Array = Any
Place = Callable[[Array], Array]


# Each call gets a source and a destination of `size` rows, and returns the part that has a result.
def all_reduce(src: Array, dst: Array) -> Array:
    world.Allreduce(src, dst)
    return dst


def all_reduce_in_place(src: Array, dst: Array) -> Array:
    world.Allreduce(MPI.IN_PLACE, src, MPI.MAX)
    return src


def reduce(src: Array, dst: Array) -> Array:
    world.Reduce(src, dst if rank == 1 else None, root=1)
    return dst


def reduce_scatter(src: Array, dst: Array) -> Array:
    world.Reduce_scatter_block(src, dst[0])
    return dst[0]


def reduce_scatter_in_place(src: Array, dst: Array) -> Array:
    world.Reduce_scatter_block(MPI.IN_PLACE, src)
    return src[0]


def all_gather(src: Array, dst: Array) -> Array:
    world.Allgather(src[0], dst)
    return dst


def all_gather_in_place(src: Array, dst: Array) -> Array:
    world.Allgather(MPI.IN_PLACE, src)
    return src


def all_to_all(src: Array, dst: Array) -> Array:
    world.Alltoall(src, dst)
    return dst


def all_to_all_in_place(src: Array, dst: Array) -> Array:
    world.Alltoall(MPI.IN_PLACE, src)
    return src


def broadcast(src: Array, dst: Array) -> Array:
    world.Bcast(src, root=size - 1)
    return src


CALLS = [
    all_reduce,
    all_reduce_in_place,
    reduce,
    reduce_scatter,
    reduce_scatter_in_place,
    all_gather,
    all_gather_in_place,
    all_to_all,
    all_to_all_in_place,
    broadcast,
]


def results(source: Place, destination: Place) -> list[float]:
    """Returns a weighted sum of each call's result, for each length and type."""
    sums = []
    for length in (1, 100_003):
        for dtype in (np.float64, np.int32):
            values = (np.arange(size * length) * (rank + 3) % 11).astype(dtype).reshape(size, -1)
            for call in CALLS:
                result = call(source(values), destination(np.zeros_like(values)))
                flat = (result.get() if hasattr(result, "get") else result).ravel()
                sums.append(float(flat @ (np.arange(flat.size) % 13.0 + 1)))
    return sums


def messages(place: Place) -> list[Any]:
    """Makes the calls that reach MPI, or our host routes, through a mirror."""
    after = (rank + 1) % size
    before = (rank - 1) % size
    mine = place(np.arange(12.0).reshape(4, 3) + rank)
    ring, started, total, prefix = (place(np.zeros((4, 3))) for _ in range(4))
    gathered = place(np.zeros((size, 4, 3)))
    parts = place(np.zeros(size * 12))
    world.Sendrecv(mine, after, recvbuf=ring, source=before)
    requests = [world.Irecv(started), world.Isend(mine, after), world.Iallreduce(mine, total)]
    MPI.Request.Waitall(requests)
    world.Scan(mine, prefix)
    world.Gather(mine, gathered, root=0)
    world.Allgatherv([mine, rank + 1], [parts, [other + 1 for other in range(size)]])
    column = MPI.DOUBLE.Create_vector(4, 1, 3).Commit()
    world.Bcast([mine, 1, column], root=0)
    return [array.tolist() for array in (ring, started, total, prefix, gathered, parts, mine)]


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
