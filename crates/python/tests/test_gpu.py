"""Arrays on a GPU, from CuPy, PyTorch and JAX. They run with `TEST_DEVICE=cuda`."""

import os
import sys

import allcomm
import numpy as np
import pytest
from ranks import EXAMPLES, finish, launcher, mistake_of, on_ranks, run, start

pytestmark = pytest.mark.skipif(os.environ.get("TEST_DEVICE") != "cuda", reason="needs a GPU")

SLOW_FILL = """long long start = clock64(); while (clock64() - start < (i ? 0 : 20000000)); y = x"""


def cupy_calls(world: allcomm.Communicator) -> None:
    import cupy

    fill, peer = cupy.ElementwiseKernel("T x", "T y", SLOW_FILL), 1 - world.rank
    with cupy.cuda.Stream(non_blocking=True):
        for length in (3, 1 << 21):
            # Only a call on the array's own stream comes after the kernel.
            values, whole = cupy.zeros(length), cupy.zeros((2, length))
            assert (world.all_reduce(fill(1.0 + world.rank, values)) == 3).all()
            assert (world.all_gather(fill(world.rank + 0.0, values), whole)[peer] == peer).all()
            world.start_all_reduce(fill(2.0, values)).wait()
            world.send_receive(values, peer, whole[0], peer)
            assert (whole[0] == 4).all() and world.exact_sum(values) == 8 * length
        assert world.all_reduce(cupy.array([world.rank == 1]), "bitor").item()
        assert (world.all_reduce(cupy.ones((2, 3), order="F")) == 2).all()
        halo = allcomm.Grid(world, [4], True).halo()
        halo.exchange(field := fill(world.rank + 0.0, cupy.zeros(4)))
        assert field.tolist() == [peer, world.rank, world.rank, peer]
    with mistake_of(world, 1, "contiguous"):
        world.all_reduce(cupy.ones(4)[::2] if world.rank else cupy.ones(2))
    with mistake_of(world, 1, "in one place"):
        world.all_reduce(cupy.ones(2), out=np.ones(2) if world.rank else cupy.ones(2))
    assert world.shared_array(1000, pinned=True).sum() == 0
    world.synchronize()


@pytest.mark.parametrize("route", ["auto", "ipc", "staged", "nccl"])
def test_cupy_arrays_on_their_stream(route: str) -> None:
    # NCCL takes ranks on one GPU only if it thinks that they are on different hosts.
    code = f"""os.environ["NCCL_HOSTID"] = f"rank-{{world.rank}}"
os.environ["ALLCOMM_DEVICE_ROUTE"] = "{route}"
import test_gpu
test_gpu.cupy_calls(world := allcomm.init())
assert {dict(auto={"ipc", "staged"}).get(route, {route})} <= set(world.stats())"""
    run(2, code, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


@on_ranks(2, XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_jax_arrays_are_sources(world: allcomm.Communicator) -> None:
    import cupy
    import jax

    for device, out in ((jax.devices()[0], cupy.zeros(9)), (jax.devices("cpu")[0], np.zeros(9))):
        values, out = jax.device_put(np.ones(9, "f4"), device) * 2, out.astype("f4")
        assert (world.all_reduce(values, out=out) == 4).all()
        world.broadcast(out if world.rank else values)
        assert (out == 2).all() or world.rank == 0
        with mistake_of(world, 0, "read-only"):
            world.all_reduce(out if world.rank else values)


@on_ranks(2, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_torchs_expandable_memory_and_streams(world: allcomm.Communicator) -> None:
    import allcomm.torch  # noqa: F401
    import torch

    torch.distributed.init_process_group("allcomm")
    for length in (1 << 10, 1 << 24, 1 << 23):
        with torch.cuda.stream(torch.cuda.Stream()):
            values = torch.zeros(length, device="cuda")
            torch.cuda._sleep(20_000_000)
            world.all_reduce(values.add_(1))
            torch.cuda._sleep(20_000_000)
            work = torch.distributed.all_reduce(values.add_(1), async_op=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert work.wait() and (values == 6).all()
        del values, work
        torch.cuda.empty_cache()


def test_the_heat_example_prints_the_same_as_on_the_cpu() -> None:
    command = [EXAMPLES / "heat.py", "--cells", 50]
    on_cpu, _ = finish(start([sys.executable, *command]))
    assert finish(start([*launcher(2), *command, "--gpu"]))[0] == on_cpu
