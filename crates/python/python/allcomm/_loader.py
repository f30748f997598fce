"""Importing this decides which native module is `allcomm._native`, and tells it of pip's UCX.

A build from source has one module. The wheel of `cargo xtask wheel` has three: the plain one, which
has no MPI and the usual file name, and one for each family of MPIs. An MPI is loaded only if it
will be used, since it takes time to load, and brings libraries such as a UCX of its own.
"""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from ._errors import Error, InvalidArgumentError, UnavailableError

_NATIVE = "allcomm._native"
_VARIABLE = "ALLCOMM_MPI"

why_no_mpi = (
    "it was built without; install the wheel that `cargo xtask wheel` makes, or build with "
    "`pip install --config-settings build-args=--features=mpi`"
)
"""Why the native module has no MPI, if it has none, and what the user can do about that."""


def _module_file(family: str) -> Path:
    return Path(__file__).with_name(f"_native.{family}.abi3.so")


def _is_set(*variables: str) -> bool:
    return any(os.environ.get(variable, "").strip() for variable in variables)


def launcher_calls_for_mpi() -> bool:
    """Says whether `init` would use MPI if it had one. A test compares this with the engine."""
    if _is_set("TORCHELASTIC_RUN_ID"):
        return False
    if _is_set("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"):
        return True
    # A step of one task can do without. It is often a shell, in which Open MPI would abort.
    is_srun = os.environ.get("SLURM_STEP_NUM_TASKS", "").strip() not in ["", "1"]
    if _is_set("ALLCOMM_STORE"):
        return is_srun
    if _is_set("PMI_RANK", "PMI_ID", "PALS_RANKID"):
        return True
    is_other = _is_set("ALPS_APP_PE", "MV2_COMM_WORLD_SIZE", "FLUX_JOB_SIZE", "JSM_NAMESPACE_SIZE")
    return (is_srun or is_other) and not (_is_set("RANK") and _is_set("WORLD_SIZE"))


def _may_have_mpi_already() -> bool:
    return b"/libmpi" in Path("/proc/self/maps").read_bytes()


def _native_module_for(library: Path) -> ModuleType:
    """Loads an MPI's `library`, and then the module of its family."""
    from . import _libmpi

    family = _libmpi.load(library)
    spec = importlib.util.spec_from_file_location(_NATIVE, _module_file(family.value))
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise UnavailableError(f"{library} lacks what allcomm needs ({error})") from None
    spec.loader.exec_module(module)
    return module


def _library_named(choice: str) -> Path:
    """Returns the library that the user's `choice` stands for: a path, or the name of a family."""
    from . import _libmpi

    loaded = _libmpi.in_process()
    if os.sep in choice:
        library = Path(choice).absolute()
        if loaded and loaded != library.resolve():
            raise UnavailableError(f"the process has loaded another MPI, {loaded}")
        return library
    try:
        family = _libmpi.Family("".join(filter(str.isalnum, choice.lower())))
    except ValueError:
        raise InvalidArgumentError(
            "it must be auto, none, openmpi, mpich, or the path of an MPI's library"
        ) from None
    if loaded and _libmpi.family_of(loaded) != family:
        raise UnavailableError(f"the process has loaded another MPI, {loaded}")
    return loaded or _libmpi.find([family])


def _library_in_sight() -> Path | None:
    """Returns the library that the process has loaded, or else the launcher's, if it needs one."""
    is_needed = launcher_calls_for_mpi()
    if not is_needed and not _may_have_mpi_already():
        return None
    # This takes longer to import than a job with no MPI should wait.
    from . import _libmpi

    if loaded := _libmpi.in_process():
        return loaded
    return _libmpi.find(_libmpi.families_of_launcher()) if is_needed else None


def _module_with_mpi() -> ModuleType | None:
    """Returns the module for this process's MPI, if any. Only a choice of the user's fails here."""
    global why_no_mpi
    choice = os.environ.get(_VARIABLE, "").strip()
    if choice.lower() == "none":
        why_no_mpi = f"{_VARIABLE} is none; unset it"
        return None
    if choice.lower() not in ["", "auto"]:
        try:
            return _native_module_for(_library_named(choice))
        except Error as error:
            raise type(error)(f"{_VARIABLE} is {choice!r}, but {error}") from None
    try:
        if library := _library_in_sight():
            return _native_module_for(library)
        why_no_mpi = f"no launcher called for one when allcomm was imported; set {_VARIABLE}"
    except UnavailableError as error:
        why_no_mpi = f"{error}; load the launcher's MPI, or give its library's path in {_VARIABLE}"
    return None


def _ucx_of_pip() -> Path | None:
    """Returns the library in the package `libucx`, which is not imported."""
    for folder in sys.path:
        library = Path(folder, "libucx/lib/libucp.so.0")
        if os.path.isfile(library):
            return library.absolute()
    return None


def _install() -> None:
    is_wheel = _module_file("mpich").exists()
    if is_wheel and (module := _module_with_mpi()):
        sys.modules[_NATIVE] = module
    native = importlib.import_module(_NATIVE)
    if ucx := _ucx_of_pip():
        native.set_ucx_fallback(ucx)


_install()
