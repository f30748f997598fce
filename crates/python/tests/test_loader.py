"""How the wheel picks an MPI. `wheel_jobs.py` runs jobs with the wheel itself."""

import importlib.util
import os
import shlex
import site
import sys
from pathlib import Path

import allcomm
import pytest
from allcomm import _libmpi, _loader, _native
from allcomm._libmpi import Family
from ranks import finish, start

PREFIXES = ("OMPI_", "PMI", "PALS_", "SLURM_", "TORCHELASTIC_", "MPI_LOCAL", "ALLCOMM_")

# The variables of a launcher, and the families of MPI that are tried under it.
LAUNCHERS = [
    ("", ""),
    ("OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=0", "openmpi"),
    ("PMI_SIZE=2 PMI_RANK=0 MPI_LOCALNRANKS=2", "mpich"),
    ("SLURM_STEP_NUM_TASKS=2 PMIX_RANK=0", "openmpi mpich"),
    ("SLURM_STEP_NUM_TASKS=2 PMI_SIZE=2 PMI_RANK=0 PMI_FD=9", "mpich"),
    ("PALS_RANKID=1", "mpich openmpi"),
    ("SLURM_STEP_NUM_TASKS=2", "mpich openmpi"),
    ("ALPS_APP_PE=1", "mpich openmpi"),
    ("FLUX_JOB_SIZE=2", "mpich openmpi"),
    ("PALS_RANKID=1 PMI_SIZE=2", "mpich openmpi"),
    ("OMPI_COMM_WORLD_SIZE=2 RANK=0 WORLD_SIZE=2", "openmpi"),
    ("OMPI_COMM_WORLD_SIZE=2 RANK=0 WORLD_SIZE=2 ALLCOMM_STORE=x", "openmpi"),
    ("SLURM_STEP_NUM_TASKS=2 RANK=0 WORLD_SIZE=2", ""),
    ("SLURM_NTASKS=2 RANK=0 WORLD_SIZE=2 ALLCOMM_STORE=x", ""),
    ("SLURM_STEP_NUM_TASKS=2 PMIX_RANK=0 RANK=0 WORLD_SIZE=1 ALLCOMM_STORE=x", "openmpi mpich"),
    ("SLURM_STEP_NUM_TASKS=2 RANK=0 WORLD_SIZE=1 ALLCOMM_STORE=x", "mpich openmpi"),
    ("PMI_SIZE=2 PMI_RANK=0 RANK=0 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=a", ""),
]


@pytest.fixture
def patch(monkeypatch: pytest.MonkeyPatch) -> pytest.MonkeyPatch:
    """Hides whatever launcher has started the tests."""
    for name in list(os.environ):
        if name.startswith(PREFIXES) or name in ["RANK", "WORLD_SIZE"]:
            monkeypatch.delenv(name)
    return monkeypatch


def touch(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch(0o755)
    return file


@pytest.mark.parametrize(("variables", "families"), LAUNCHERS)
def test_the_launcher_gives_the_family(
    patch: pytest.MonkeyPatch, variables: str, families: str
) -> None:
    for pair in variables.split():
        patch.setenv(*pair.split("="))
    tried = _libmpi.families_of_launcher() if _loader.launcher_calls_for_mpi() else []
    assert [family.value for family in tried] == families.split()
    if allcomm.HAS_MPI:
        assert bool(tried) == bool(_native.mpi_launcher())


def test_a_shell_under_srun_loads_no_mpi(patch: pytest.MonkeyPatch) -> None:
    patch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert not _loader.launcher_calls_for_mpi()


def test_the_launchers_own_installation_comes_first(
    patch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    patch.setattr(_libmpi, "_daemon", lambda: tmp_path / "launcher/bin/hydra_pmi_proxy")
    patch.setattr(_libmpi, "_is_known_to_loader", lambda name: False)
    patch.setattr(sys, "prefix", str(tmp_path / "environment"))
    patch.setattr(site, "ENABLE_USER_SITE", False)
    patch.setenv("LD_LIBRARY_PATH", str(tmp_path / "module"))
    patch.setenv("PATH", str(touch(tmp_path / "site/bin/mpirun").parent))
    other_family = touch(tmp_path / "launcher/lib/libmpi.so.40")
    in_order = [
        touch(tmp_path / "launcher/lib64/libmpich.so.12"),
        touch(tmp_path / "environment/lib/libmpi.so.12"),
        touch(tmp_path / "module/libmpi.so.12"),
        touch(tmp_path / "site/lib/release/libmpi.so.12"),
        other_family,
    ]
    for library in in_order:
        assert _libmpi.find([Family.MPICH, Family.OPEN_MPI]) == library
        library.unlink()
    with pytest.raises(allcomm.UnavailableError, match=r"no libmpi\.so\.40 .*launcher/lib64"):
        _libmpi.find([Family.OPEN_MPI])


def test_a_librarys_name_gives_its_family() -> None:
    for name, family in [
        ("libmpi.so.40.30.4", Family.OPEN_MPI),
        ("libmpich.so.12", Family.MPICH),
        ("libmpi_gnu_123.so.12.0.0", Family.MPICH),
        ("libmpi_abi.so.1", None),
        ("libmpi.so.20", None),
    ]:
        assert _libmpi.family_of(Path(name)) == family


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ("lam", "'lam', but it must be auto, none, openmpi, mpich, or the path"),
        ("/nowhere/libmpi.so.40", "can't be loaded .*No such file"),
        (_native.__file__, "is neither Open MPI's"),
    ],
)
@pytest.mark.skipif(allcomm.HAS_MPI, reason="this process has an MPI, which a choice can't replace")
def test_a_bad_choice_is_named(patch: pytest.MonkeyPatch, choice: str, words: str) -> None:
    patch.setenv("ALLCOMM_MPI", choice)
    with pytest.raises(allcomm.Error, match=f"ALLCOMM_MPI is .*{words}"):
        _loader._module_with_mpi()


@pytest.mark.skipif("MPI_LAUNCHER" not in os.environ, reason="no MPI_LAUNCHER is set")
@pytest.mark.skipif(allcomm.HAS_MPI, reason="this build links an MPI")
def test_a_rank_finds_the_mpi_of_its_mpirun() -> None:
    code = """
import ctypes
from allcomm import _libmpi
assert _libmpi._daemon() and not _libmpi.in_process()
library = _libmpi.find(_libmpi.families_of_launcher())
assert [_libmpi.load(library)] == _libmpi.families_of_launcher()
assert _libmpi.in_process() == library.resolve() and ctypes.CDLL(None).MPI_Init
"""
    command = [*shlex.split(os.environ["MPI_LAUNCHER"]), 1, sys.executable, "-c", code]
    finish(start(command, ALLCOMM_MPI="none"))


@pytest.mark.skipif(allcomm.HAS_MPI, reason="this build's MPI may link a UCX")
@pytest.mark.skipif(not importlib.util.find_spec("libucx"), reason="libucx is not installed")
def test_pips_ucx_is_found_but_not_loaded() -> None:
    code = """
import sys
from allcomm import _loader
assert _loader._ucx_of_pip() and "libucx" not in sys.modules
assert "libucp" not in open("/proc/self/maps").read()
"""
    finish(start([sys.executable, "-c", code]))
