"""allcomm as a back end of torch.distributed, for CPU and CUDA tensors.

>>> import allcomm.torch
>>> torch.distributed.init_process_group("allcomm")
"""

from typing import Any

import torch
import torch.distributed as dist

from .._errors import InvalidArgumentError
from ._group import NAME, Group
from ._joining import Options, create

__all__ = ["Options", "register", "synchronize"]


def register() -> None:
    """Makes the back end known. Importing this module does that, and so does PyTorch from 2.14."""
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])


def synchronize(group: Any = None) -> None:
    """Waits for this rank's collectives in a group, and raises if one has failed on the GPU."""
    backend = (group or dist.group.WORLD)._get_backend(torch.device("cuda"))
    if not isinstance(backend, Group):
        raise InvalidArgumentError(f"synchronize: the group's back end is not {NAME}")
    backend.synchronize()


register()
