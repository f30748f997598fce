"""Finding the NCCL that pip has installed, which is not on the loader's path."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

_NAME = "libnccl.so.2"


@functools.cache
def load() -> None:
    """Loads pip's copy, which the engine then finds by its name, unless another has been chosen."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(_NAME, os.RTLD_NOLOAD)
        return
    chosen = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    if any(Path(folder, _NAME).exists() for folder in chosen):
        return
    copies = (Path(folder, "nvidia/nccl/lib", _NAME) for folder in sys.path)
    if copy := next((copy for copy in copies if copy.exists()), None):
        # Without it, the engine says what is missing.
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(copy.absolute()))
