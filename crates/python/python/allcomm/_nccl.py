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
    # This succeeds only if a copy has been loaded already.
    with contextlib.suppress(OSError):
        ctypes.CDLL(_NAME, os.RTLD_NOLOAD)
        return
    chosen = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    if any(Path(folder, _NAME).exists() for folder in chosen):
        return
    for folder in sys.path:
        copy = Path(folder, "nvidia/nccl/lib", _NAME)
        if copy.exists():
            # If it can't be loaded, the engine says what is missing.
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(copy.absolute()))
            return
