"""A barrier that also waits for the GPU, as that of PyTorch's NCCL back end does."""

import time
from collections.abc import Mapping, Sequence

import torch

from .. import _native
from .._communicator import Communicator
from .._errors import TimeoutError

_LONGEST_PAUSE = 0.001

# A pause between polls is this fraction of the wait so far, so it adds little to a short wait.
_PAUSE_FRACTION = 1 / 8


def mark_current_streams() -> list[torch.cuda.Event]:
    """Marks the end of the work so far in this thread's stream, on each GPU that is in use."""
    if not torch.cuda.is_initialized():
        return []
    used = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    return [torch.cuda.current_stream(device).record_event() for device in used]


def barrier(
    world: Communicator,
    marks: Sequence[torch.cuda.Event],
    side_streams: Mapping[torch.device, torch.cuda.Stream],
    timeout: float,
) -> None:
    """Returns once every rank's GPU has got past its `marks` and the group's earlier calls."""
    events = [*marks, *(stream.record_event() for stream in list(side_streams.values()))]
    if events:
        _wait_for(events, world, timeout)
        world.synchronize()
    world.barrier()


def _wait_for(events: Sequence[torch.cuda.Event], world: Communicator, timeout: float) -> None:
    """Polls the `events`, so that Ctrl-C and the `timeout` work."""
    start = time.monotonic()
    for event in events:
        while not event.query():
            waited = time.monotonic() - start
            if waited > timeout:
                why = f"gave up after {timeout:g}s of waiting for earlier work on this rank's GPU"
                _native.note_failure(why)
                world.abort(why)
                raise TimeoutError(why, [world.rank])
            time.sleep(min(waited * _PAUSE_FRACTION, _LONGEST_PAUSE))
