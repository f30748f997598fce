"""`python -m allcomm`, the launchers of others, and the children of ranks."""

import shutil
import signal
import sys
from pathlib import Path

import allcomm
import pytest
from ranks import by_hand, finish, launcher, run, start

INIT = [sys.executable, "-c", "import allcomm; print(allcomm.init().size)"]

# The child ignores SIGTERM and leaves the session. It holds the job's pipes until it ends.
LEAVES_A_CHILD = """
import subprocess, sys, time
child = ["sh", "-c", "trap '' TERM; echo $$; exec sleep 1000"]
subprocess.Popen(child, start_new_session=True)
"""


def test_the_launcher_says_what_is_wrong() -> None:
    assert "1 to 1024 ranks" in finish(start([*launcher(0), "x.py"]), succeeds=False).stderr
    assert "name a script" in finish(start(launcher(2)), succeeds=False).stderr
    out, _ = finish(start([*launcher(1), "-c", "import sys; print(sys.argv[1:])", "-n", "a b"]))
    assert out == "['-n', 'a b']\n"


def test_the_launcher_imports_no_numpy() -> None:
    python, *arguments = launcher(1)
    _, imported = finish(start([python, "-X", "importtime", *arguments, "-m", "this"]))
    assert "allcomm._errors" in imported and "numpy" not in imported
    assert all(name in dir(allcomm) and hasattr(allcomm, name) for name in allcomm.__all__)


def test_ranks_with_only_pytorchs_variables_need_no_pytorch() -> None:
    code = """
import allcomm, sys
sys.modules["torch"] = None
assert allcomm.init().all_reduce_scalar(1) == 2
"""
    by_hand(2, code)


def test_the_stores_port_is_kept_for_rank_0() -> None:
    code = """
import os, socket
address = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
try:
    socket.socket().bind(address)
except OSError:
    print("taken")
socket.create_server(address)
"""
    assert finish(start([*launcher(1), "-c", code])).stdout == "taken\n"


@pytest.mark.parametrize("end", [None, signal.SIGTERM, signal.SIGKILL])
def test_the_launcher_leaves_no_process_and_no_file(end: int | None, tmp_path: Path) -> None:
    code = LEAVES_A_CHILD + ("time.sleep(1000)" if end else "")
    job = start([*launcher(2), "-c", code], TMPDIR=str(tmp_path))
    assert job.stdout.readline()
    if end:
        job.send_signal(end)
    # The pipes close only once all have gone.
    finish(job, succeeds=not end)
    assert not list(tmp_path.iterdir())


def test_the_launchers_other_children_are_none_of_the_jobs() -> None:
    script = '(exit 3) & (sleep 2; echo spared) & exec "$@"'
    code = "import allcomm, os; os.system('(sleep 0.1; exit 4) &'); os.system('sleep 0.3')"
    assert finish(start(["sh", "-c", script, "sh", *launcher(2), "-c", code])).stdout == "spared\n"


def test_init_keeps_the_variables_timeout_and_names_a_rank_that_has_exited() -> None:
    code = """
import allcomm, os, time
if os.environ["RANK"] == "1":
    time.sleep({})
    raise SystemExit
try:
    allcomm.init()
except allcomm.Error as error:
    print(type(error).__name__, error.ranks)
"""
    for seconds, timeout, kind in ((1000, "300ms", "TimeoutError"), (0, "none", "PeerLeftError")):
        job = start([*launcher(2), "-c", code.format(seconds)], ALLCOMM_TIMEOUT=timeout)
        assert finish(job, succeeds=False).stdout == f"{kind} (1,)\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_pools_workers_do_not_join_the_job(method: str, tmp_path: Path) -> None:
    script = tmp_path / "pool.py"
    script.write_text(f"""
import allcomm, multiprocessing
world = allcomm.init()
def work(_):
    try:
        world.barrier()
    except allcomm.InvalidArgumentError as error:
        return world.rank, "child of rank" in str(error)
if __name__ == "__main__":
    with multiprocessing.get_context("{method}").Pool(1) as pool:
        assert pool.map(work, [0]) == [(world.rank, True)]
    assert allcomm.init().all_reduce_scalar(1) == 2
""")
    finish(start([*launcher(2), script]))


def test_a_rank_can_launch_a_job_of_its_own() -> None:
    inner = [*map(str, launcher(2)), "-c", "import allcomm; allcomm.init().barrier()"]
    run(2, f"import subprocess\nif world.rank: subprocess.run({inner}, check=True)")


@pytest.mark.parametrize(
    "variables",
    ["PMI_SIZE=4", "PMIX_RANK=1", "PALS_RANKID=0", "PMI_SIZE=4 RANK=0 WORLD_SIZE=1"],
)
@pytest.mark.skipif(allcomm.HAS_MPI, reason="this build has MPI")
def test_an_mpi_launcher_is_not_taken_for_a_world_of_one(variables: str) -> None:
    job = start(INIT, ALLCOMM_MPI="none", **dict(pair.split("=") for pair in variables.split()))
    _, err = finish(job, succeeds=False)
    assert "no MPI" in err and "unset that variable" in err


@pytest.mark.skipif(allcomm.HAS_MPI, reason="this build has MPI")
def test_a_launch_of_one_rank_needs_no_mpi() -> None:
    assert finish(start(INIT, SLURM_STEP_NUM_TASKS="1", PMIX_RANK="0")).stdout == "1\n"


def test_a_process_that_multiprocessing_forked_fails_after_an_ignored_error() -> None:
    code = """
import allcomm, multiprocessing, sys
def work():
    world = allcomm.init()
    if world.rank:
        world.send(b"lost", 0)
    world.barrier()
child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
sys.exit(child.exitcode)
"""
    assert "ending the job" in finish(start([*launcher(2), "-c", code]), succeeds=False).stderr


@pytest.mark.skipif(not shutil.which("mpiexec.hydra"), reason="MPICH's launcher is missing")
@pytest.mark.skipif(allcomm.HAS_MPI, reason="this build has MPI")
def test_a_launchers_pmi_is_enough() -> None:
    code = """
import allcomm
assert not allcomm.HAS_MPI
for _ in range(2):
    assert allcomm.init().all_reduce_scalar(1) == 3
"""
    finish(start(["mpiexec.hydra", "-n", 3, sys.executable, "-c", code], ALLCOMM_MPI="none"))
