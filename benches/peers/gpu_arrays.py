"""Times calls on GPU arrays from Python, by the method and in the JSON of `allcomm bench`.

    mpirun -n 4 -x LD_PRELOAD=liballcomm_preload.so python3 gpu_arrays.py mpi4py BYTES
    mpirun -n 4 -x LD_PRELOAD=liballcomm_preload.so python3 gpu_arrays.py gloo BYTES
    mpirun -n 2 -x LD_PRELOAD=liballcomm_preload.so python3 gpu_arrays.py sendrecv BYTES

Our side is mpi4py's Allreduce on the GPU array. The peer is get, Allreduce and set over MPI
itself, or PyTorch's Gloo. With `sendrecv`, both sides pass the array round a ring instead.
"""

import ctypes
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import cupy
import numpy as np
from mpi4py import MPI

# Each side is timed so often, after one call that warms up.
ROUNDS = 7
ELEMENT_BYTES = 8

Call = Callable[[], object]
world = MPI.COMM_WORLD


@dataclass
class Comparison:
    """Two ways to make one call on GPU arrays."""

    name: str
    ours: Call
    theirs: Call
    source: cupy.ndarray
    result: cupy.ndarray
    # Gives this rank's result from rank 0's source. Each rank's source is that plus its rank.
    expected: Callable[[np.ndarray], np.ndarray]

    def time_us(self, call: Call, first_value: int) -> float:
        """Makes the call on new values, checks it, and returns the slowest rank's time."""
        ramp = np.arange(first_value, first_value + self.source.size, dtype=np.float64)
        self.source.set(ramp + world.rank)
        cupy.cuda.Device().synchronize()
        world.Barrier()
        start = time.perf_counter()
        call()
        cupy.cuda.Device().synchronize()
        elapsed = time.perf_counter() - start
        world.Barrier()
        if not np.array_equal(self.result.get(), self.expected(ramp)):
            print("wrong result", file=sys.stderr, flush=True)
            world.Abort(1)
        return float(max(world.allgather(elapsed))) * 1e6


def all_reduce_through_the_host(array: cupy.ndarray) -> Call:
    # MPI is called by its profiling name, or the preloaded library would speed up the peer too.
    all_reduce = ctypes.CDLL(MPI.__file__).PMPI_Allreduce
    datatype = ctypes.c_void_p(MPI._handleof(MPI.DOUBLE))
    op = ctypes.c_void_p(MPI._handleof(MPI.SUM))
    comm = ctypes.c_void_p(MPI._handleof(world))
    mine = np.empty(array.size)
    total = np.empty(array.size)
    src = ctypes.c_void_p(mine.ctypes.data)
    dst = ctypes.c_void_p(total.ctypes.data)

    def call() -> None:
        array.get(out=mine)
        all_reduce(src, dst, array.size, datatype, op, comm)
        array.set(total)

    return call


def all_reduce_on_gloo(array: cupy.ndarray) -> Call:
    import torch
    import torch.distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    folder = world.bcast(tempfile.mkdtemp() if world.rank == 0 else None)
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=world.rank, world_size=world.size
    )
    tensor = torch.from_dlpack(array)
    return lambda: torch.distributed.all_reduce(tensor)


def all_reduces(array: cupy.ndarray, theirs: Call) -> Comparison:
    return Comparison(
        name="all-reduce",
        ours=lambda: world.Allreduce(MPI.IN_PLACE, array),
        theirs=theirs,
        source=array,
        result=array,
        expected=lambda ramp: (ramp + (world.size - 1) / 2) * world.size,
    )


def ring_shifts(array: cupy.ndarray) -> Comparison:
    next_rank = (world.rank + 1) % world.size
    previous_rank = (world.rank - 1) % world.size
    result = cupy.empty_like(array)
    outgoing = np.empty(array.size)
    incoming = np.empty(array.size)

    def through_the_host() -> None:
        array.get(out=outgoing)
        world.Sendrecv(outgoing, next_rank, recvbuf=incoming, source=previous_rank)
        result.set(incoming)

    return Comparison(
        name="send-recv",
        ours=lambda: world.Sendrecv(array, next_rank, recvbuf=result, source=previous_rank),
        theirs=through_the_host,
        source=array,
        result=result,
        expected=lambda ramp: ramp + previous_rank,
    )


def main(peer: str, size: int) -> None:
    array = cupy.empty(size // ELEMENT_BYTES)
    match peer:
        case "mpi4py":
            comparison = all_reduces(array, all_reduce_through_the_host(array))
        case "gloo":
            comparison = all_reduces(array, all_reduce_on_gloo(array))
        case "sendrecv":
            comparison = ring_shifts(array)
        case _:
            sys.exit(__doc__)

    our_times = []
    their_times = []
    for round_number in range(1 + ROUNDS):
        our_times.append(comparison.time_us(comparison.ours, 2 * round_number))
        their_times.append(comparison.time_us(comparison.theirs, 2 * round_number + 1))
    our_us = statistics.median(our_times[1:])
    peers = [{"name": peer, "time_us": statistics.median(their_times[1:])}]
    row = {"collective": comparison.name, "bytes": size, "time_us": our_us, "peers": peers}
    if world.rank == 0:
        print(json.dumps({"rows": [row]}))


main(sys.argv[1], int(sys.argv[2]))
