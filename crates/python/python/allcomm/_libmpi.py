"""Finding and loading an MPI's library, for the wheel's native modules, which link none.

MPIs come in two families, and those of a family share an ABI. A library's version number tells its
family: Open MPI has had `libmpi.so.40` since its release 3, and MPICH and its derivatives have 12.
"""

import ctypes
import enum
import os
import re
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from ._errors import UnavailableError


class Family(enum.Enum):
    """Its value is its name in `ALLCOMM_MPI`, and in the file of its native module."""

    OPEN_MPI = "openmpi"
    MPICH = "mpich"


_FAMILY_OF_VERSION = {"40": Family.OPEN_MPI, "12": Family.MPICH}

_FILE_NAMES = {
    Family.OPEN_MPI: ["libmpi.so.40"],
    # Debian has the second.
    Family.MPICH: ["libmpi.so.12", "libmpich.so.12"],
}

# This also takes in such names as Cray's `libmpi_gnu.so.12`.
_LIBRARY = re.compile(r"libmpi\w*\.so\.(\d+)")

# The programs that are the parents of ranks: Open MPI 4's, Open MPI 5's and MPICH's.
_DAEMONS = {"orterun", "orted", "prterun", "prte", "prted", "hydra_pmi_proxy"}


def family_of(library: Path) -> Family | None:
    """Returns the family that the name of a `library` shows, or the name that it is a link to."""
    for name in [library.name, library.resolve().name]:
        if found := _LIBRARY.match(name):
            return _FAMILY_OF_VERSION.get(found[1])
    return None


def families_of_launcher() -> list[Family]:
    """Returns the families that may be able to talk to this process's launcher, the likelier first.

    An mpirun takes its own family. Others, such as srun, offer PMIx or PMI, and a site may have
    built either family for either. One that can't reach the launcher is refused in `init`.
    """
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return [Family.OPEN_MPI]
    # Only MPICH's mpirun sets this.
    if "MPI_LOCALNRANKS" in os.environ:
        return [Family.MPICH]
    if "PMIX_RANK" in os.environ:
        return [Family.OPEN_MPI, Family.MPICH]
    # Most builds of Open MPI abort under this PMI, which the module with no MPI can speak itself.
    if "PMI_FD" in os.environ:
        return [Family.MPICH]
    return [Family.MPICH, Family.OPEN_MPI]


def in_process() -> Path | None:
    """Returns the MPI library that the process has loaded already, if it has one."""
    libraries = []
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        _, slash, rest = line.partition("/")
        if "libmpi" in rest and _LIBRARY.match(Path(rest).name):
            libraries.append(Path(slash + rest))
    # An MPI's libraries for C++ and Fortran may be there too, with longer names.
    return min(libraries, key=lambda library: len(library.name.partition(".")[0]), default=None)


def load(library: Path) -> Family:
    """Loads a `library` for the whole process, and returns its family.

    Its symbols become global. A native module needs that, as do the plug-ins of some builds of Open
    MPI, and an mpi4py that is imported later then takes this MPI.
    """
    try:
        loaded = ctypes.CDLL(str(library), os.RTLD_GLOBAL)
    except OSError as error:
        raise UnavailableError(f"{library} can't be loaded ({error})") from None
    family = Family.OPEN_MPI if hasattr(loaded, "ompi_mpi_comm_self") else Family.MPICH
    if not hasattr(loaded, "MPI_Init_thread") or family != family_of(library):
        raise UnavailableError(
            f"{library} is neither Open MPI's libmpi.so.40 nor the libmpi.so.12 of MPICH or a "
            "derivative"
        )
    return family


def find(families: Sequence[Family]) -> Path:
    """Returns the best library of the first of the `families` that has one."""
    folders = list(dict.fromkeys(_folders()))
    names = []
    for family in families:
        for folder in folders:
            for name in _FILE_NAMES[family]:
                if os.path.isfile(folder / name):
                    return folder / name
        for name in _FILE_NAMES[family]:
            if _is_known_to_loader(name):
                return Path(name)
        names += _FILE_NAMES[family]
    places = ", ".join(str(folder) for folder in folders if os.path.isdir(folder))
    raise UnavailableError(f"there is no {' or '.join(names)} on the loader's path or in {places}")


def _is_known_to_loader(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError as error:
        # The error names what is missing. If that is a dependency, `load` will report it.
        return not str(error).startswith(f"{name}:")
    return True


def _folders() -> Iterator[Path]:
    """Yields the folders that may have the right MPI, the likeliest first."""
    # Open MPI 5 says where it is, since its daemons may have been installed apart from it.
    if folder := os.environ.get("OMPI_LIBDIR_LOC"):
        yield Path(folder)
    if daemon := _daemon():
        yield from _folders_beside(daemon)
    # This is where pip and conda install an MPI.
    yield Path(sys.prefix, "lib")
    if site.ENABLE_USER_SITE:
        yield Path(site.getuserbase(), "lib")
    yield from map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    # Some sites' modules set only PATH.
    if mpirun := shutil.which("mpirun"):
        yield from _folders_beside(Path(mpirun).resolve())


def _folders_beside(program: Path) -> list[Path]:
    """Returns the folders in which the installation of a `program` may have its libraries."""
    prefix = program.parent.parent
    debian = prefix / "lib" / (sysconfig.get_config_var("MULTIARCH") or "")
    intel = prefix / "lib/release"
    return [prefix / "lib", prefix / "lib64", debian, intel]


def _daemon() -> Path | None:
    """Returns the program of the nearest ancestor that an mpirun has started ranks with."""
    pid = os.getppid()
    while pid > 1:
        try:
            program = Path(f"/proc/{pid}/exe").readlink()
            status = Path(f"/proc/{pid}/stat").read_bytes()
        except OSError:
            # The process is another user's, such as Slurm's daemon, or has ended.
            return None
        if program.name in _DAEMONS:
            return program
        # After the name in brackets come the state and the parent.
        pid = int(status.rpartition(b")")[2].split()[1])
    return None
