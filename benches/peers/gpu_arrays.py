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

import cupy
import numpy as np
from mpi4py import MPI

ROUNDS = 7
world = MPI.COMM_WORLD


def through_the_host(array: cupy.ndarray) -> Callable[[], object]:
    # By its other name, or the preloaded library would speed up the peer too.
    allreduce = ctypes.CDLL(MPI.__file__).PMPI_Allreduce
    double, add, comm = (ctypes.c_void_p(MPI._handleof(it)) for it in (MPI.DOUBLE, MPI.SUM, world))
    mine, total = np.empty(array.size), np.empty(array.size)
    src, dst = (ctypes.c_void_p(it.ctypes.data) for it in (mine, total))

    def call() -> None:
        array.get(out=mine)
        allreduce(src, dst, array.size, double, add, comm)
        array.set(total)

    return call


def gloo(array: cupy.ndarray) -> Callable[[], object]:
    import torch
    import torch.distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = world.bcast(tempfile.mkdtemp() if world.rank == 0 else None)
    torch.distributed.init_process_group(
        "gloo", f"file://{store}/store", rank=world.rank, world_size=world.size
    )
    tensor = torch.from_dlpack(array)
    return lambda: torch.distributed.all_reduce(tensor)


def rings(array: cupy.ndarray, result: cupy.ndarray) -> list[Callable[[], object]]:
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    mine, theirs = np.empty(array.size), np.empty(array.size)

    def by_hand() -> None:
        array.get(out=mine)
        world.Sendrecv(mine, after, recvbuf=theirs, source=before)
        result.set(theirs)

    return [lambda: world.Sendrecv(array, after, recvbuf=result, source=before), by_hand]


def timed(
    call: Callable[[], object], array: cupy.ndarray, result: cupy.ndarray, first: int
) -> float:
    ramp = np.arange(first, first + array.size, dtype=np.float64)
    array.set(ramp + world.rank)
    cupy.cuda.Device().synchronize()
    world.Barrier()
    start = time.perf_counter()
    call()
    cupy.cuda.Device().synchronize()
    elapsed = time.perf_counter() - start
    world.Barrier()
    total, passed = (ramp + (world.size - 1) / 2) * world.size, ramp + (world.rank - 1) % world.size
    if not np.array_equal(result.get(), total if result is array else passed):
        print("wrong result", file=sys.stderr, flush=True)
        world.Abort(1)
    return float(max(world.allgather(elapsed))) * 1e6


def main(peer: str, size: int) -> None:
    array = cupy.empty(size // 8)
    if peer == "sendrecv":
        name, result = "send-recv", cupy.empty_like(array)
        calls = rings(array, result)
    else:
        name, result = "all-reduce", array
        theirs = {"mpi4py": through_the_host, "gloo": gloo}[peer](array)
        calls = [lambda: world.Allreduce(MPI.IN_PLACE, array), theirs]
    times = [timed(calls[turn % 2], array, result, turn) for turn in range(2 * (ROUNDS + 1))]
    ours, peers = statistics.median(times[2::2]), statistics.median(times[3::2])
    row = {"collective": name, "bytes": size, "time_us": ours}
    if world.rank == 0:
        print(json.dumps({"rows": [{**row, "peers": [{"name": peer, "time_us": peers}]}]}))


main(sys.argv[1], int(sys.argv[2]))
