"""allcomm as a back end of torch.distributed, for CPU and CUDA tensors.

>>> import allcomm.torch
>>> torch.distributed.init_process_group("allcomm")
"""

import functools
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import _native, _start, _stores
from .._errors import UnavailableError
from ._group import NAME, Group

__all__ = ["register"]


def register() -> None:
    """Makes the back end known. Importing this module does that, and so does PyTorch from 2.14."""
    dist.Backend.register_backend(NAME, _create, devices=["cpu", "cuda"])


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Group:
    # A store outlasts a group that is destroyed, and a job that torchrun restarts.
    attempt = f"allcomm-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    name, seconds = f"{attempt}-{store.add(f'{attempt}-joins-{rank}', 1)}", timeout.total_seconds()
    settings = _native.Settings(seconds, None, None)
    try:
        handle = _stores.join(store, name, (rank, size), settings, seconds)
    except UnavailableError as error:
        if not (error.ranks and _native.HAS_MPI and _start.is_under_mpi()):
            raise
        ranks = _stores.all_gather(store, f"{name}-mpi", (rank, size), str(_mpi_rank()), seconds)
        handle = _native.of_world_ranks([int(text) for text in ranks], settings)
    return Group(_start.opened(handle))


@functools.cache
def _mpi_rank() -> int:
    """Starts MPI. The first group on several nodes is the default one, which has all ranks."""
    return _native.init_mpi(_native.Settings(None, None, None)).place()[0]


register()
