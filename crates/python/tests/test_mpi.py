"""Under an MPI launcher. `MPI_LAUNCHER` is its command up to the number of ranks."""

import os
import shlex
import sys

import allcomm
import pytest
from ranks import Output, finish, start

pytestmark = pytest.mark.skipif("MPI_LAUNCHER" not in os.environ, reason="no MPI_LAUNCHER is set")
needs_mpi = pytest.mark.skipif(not allcomm.HAS_MPI, reason="this build has no MPI")


def mpirun(code: str, *, succeeds: bool = True) -> Output:
    command = [*shlex.split(os.environ["MPI_LAUNCHER"]), 3, sys.executable, "-c", code]
    return finish(start(command), succeeds=succeeds)


@needs_mpi
def test_the_launchers_ranks_are_the_world() -> None:
    mpirun("""
import allcomm, test_collectives
world = allcomm.init()
assert world.size == 3 and "MPI_THREAD_MULTIPLE" in world.info()
test_collectives.check_all(world, "f8", 1000, test_collectives.padded)
if world.rank:
    settings = allcomm._native.Settings()
    group = allcomm._native.of_world_ranks([2, 1], settings)
    assert allcomm.Communicator(group).all_gather_object(world.rank) == [2, 1]
""")


@needs_mpi
def test_an_uncaught_exception_ends_the_job() -> None:
    code = """
import allcomm, time
if allcomm.init().rank == 1:
    {}["lost"]
time.sleep(1000)
"""
    _, err = mpirun(code, succeeds=False)
    assert "Traceback" in err and "rank 1 failed: KeyError" in err


@needs_mpi
def test_a_lost_message_fails_the_job() -> None:
    code = """
import allcomm
world = allcomm.init()
if world.rank == 1:
    world.send(b"lost", 0)
if world.rank == 2:
    world.send(b"lost", 1)
if world.rank == 1:
    world.probe(2)
    request = world.start_receive(bytearray(4), 2)
if world.rank == 0:
    world.discard(1)
world.barrier()
"""
    assert "a receive that was dropped" in mpirun(code, succeeds=False).stderr


@needs_mpi
def test_a_launcher_that_mpi_does_not_know_makes_no_world_of_one() -> None:
    job = start([sys.executable, "-c", "import allcomm; allcomm.init()"], PALS_RANKID="1")
    assert "PALS started several ranks" in finish(job, succeeds=False).stderr


def test_a_communicator_of_mpi4pys() -> None:
    mpirun("""
from mpi4py import MPI
import allcomm, pytest
rank = MPI.COMM_WORLD.rank
some = MPI.COMM_WORLD.Split(rank > 0, -rank)
world = allcomm.from_mpi4py(some)
some.Free()
assert world.all_gather_object(rank) == ([2, 1] if rank else [0])
with pytest.raises(allcomm.InvalidArgumentError, match="not a live"):
    allcomm.from_mpi4py(some)
""")
