"""The class that PyTorch calls: its methods, under their names in each release."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._communicator import Communicator
from .._requests import ANY, Wildcard
from . import _tensors
from ._work import Queue, Transfer, Work

NAME = "allcomm"

# Before 2.14 a back end in Python has to stand in for the whole process group.
_IS_BACKEND = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14)
_Base: Any = torch._C._distributed_c10d.Backend if _IS_BACKEND else dist.ProcessGroup

Tensors = list[Tensor]


def _listed(tensors: Tensor | Sequence[Tensor]) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _op(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


class Group(_Base):
    """A group's ranks. A process group's methods may be given a tensor for a list of one."""

    def __init__(self, world: Communicator) -> None:
        super().__init__(world.rank, world.size)
        self._world, self._queue = world, Queue()

    def _each(
        self,
        call: Callable[..., None],
        outs: Sequence[Any],
        inputs: Sequence[Any],
        opts: Any,
        *rest: Any,
    ) -> Work | None:
        """Makes a `call` for each output and its input, which are tensors or lists of them.

        As with NCCL, a caller that has not asked for `async_op` may get no work.
        """
        world, sides = self._world, (outs, inputs) if inputs else (outs,)

        def body() -> None:
            for arguments in zip(*sides, strict=True):
                call(world, *arguments, *rest)

        if self._queue.lets_through(opts):
            body()
            return None
        results, given = ([it for each in side for it in _listed(each)] for side in (outs, inputs))
        return self._queue.submit(body, results, given, opts)

    def barrier(self, opts: Any = None) -> Work | None:
        return self._each(lambda world, _: world.barrier(), [[]], (), opts)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work | None:
        return self._each(_tensors.all_reduce, _listed(tensors), (), opts, _op(opts))

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work | None:
        op = getattr(opts, "reduceOp", dist.ReduceOp.SUM)
        return self._each(_tensors.reduce, _listed(tensors), (), opts, op, _root(opts))

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work | None:
        return self._each(_tensors.broadcast, _listed(tensors), (), opts, _root(opts))

    def allgather(self, outs: list[Tensors], tensors: Tensors, opts: Any = None) -> Work | None:
        lists = [outs] if isinstance(tensors, Tensor) else outs
        return self._each(_tensors.all_gather, lists, _listed(tensors), opts)

    def allgather_coalesced(
        self, outs: list[Tensors], tensors: Tensors, opts: Any = None
    ) -> Work | None:
        return self._each(_tensors.all_gather, list(zip(*outs, strict=True)), tensors, opts)

    def all_gather_single(self, outs: Tensors, tensors: Tensors, opts: Any = None) -> Work | None:
        return self._each(_tensors.all_gather_single, _listed(outs), _listed(tensors), opts)

    def gather(self, outs: list[Tensors], tensors: Tensors, opts: Any = None) -> Work | None:
        return self._each(_tensors.gather, outs or [[]], tensors, opts, _root(opts))

    def gather_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Work | None:
        return self._each(_tensors.gather_single, [out], [tensor], opts, _root(opts))

    def scatter(self, outs: Tensors, tensors: list[Tensors], opts: Any = None) -> Work | None:
        return self._each(_tensors.scatter, outs, tensors or [[]], opts, _root(opts))

    def reduce_scatter(
        self, outs: Tensors, tensors: list[Tensors], opts: Any = None
    ) -> Work | None:
        lists = [tensors] if isinstance(outs, Tensor) else tensors
        return self._each(_tensors.reduce_scatter, _listed(outs), lists, opts, _op(opts))

    def reduce_scatter_single(
        self, outs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work | None:
        call = _tensors.reduce_scatter_single
        return self._each(call, _listed(outs), _listed(tensors), opts, _op(opts))

    def alltoall(self, outs: Tensors, tensors: Tensors, opts: Any = None) -> Work | None:
        return self._each(_tensors.all_to_all, [outs], [tensors], opts)

    def all_to_all_single(
        self, out: Tensor, tensor: Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> Work | None:
        return self._each(_tensors.all_to_all_single, [out], [tensor], opts, (received, sent))

    allreduce_coalesced = allreduce_sparse = allreduce
    all_gather_single_coalesced = all_gather_single
    reduce_scatter_single_coalesced = reduce_scatter_single
    # The names before 2.13.
    _allgather_base = allgather_into_tensor_coalesced = all_gather_single
    _reduce_scatter_base = reduce_scatter_tensor_coalesced = reduce_scatter_single
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, to: int, tag: int) -> Transfer:
        [tensor] = tensors
        return Transfer(self._world.start_send(_tensors.moved(tensor), to, tag), tensor, list)

    def recv(self, tensors: Tensors, source: int | Wildcard, tag: int) -> Transfer:
        [tensor] = tensors
        request = self._world.start_receive(run := _tensors.moved(tensor), source, tag)
        return Transfer(request, tensor, lambda: _tensors.store(run, tensor))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Transfer:
        return self.recv(tensors, ANY, tag)

    def shutdown(self) -> None:
        self._queue.close()
        self._world.close()

    def abort(self) -> None:
        self._world.abort("the process group was aborted")
        self.shutdown()

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._queue.calls

    if not _IS_BACKEND:
        # A process group asks its back ends for these, and this one has none.
        supports_splitting = supports_coalescing = False
        _name = _description = ""

        def _get_backend(self, device: torch.device) -> "Group":
            return self

        def getGroupName(self) -> str:
            return self._name

        def setGroupName(self, name: str) -> None:
            self._name = name

        def getGroupDesc(self) -> str:
            return self._description

        def setGroupDesc(self, description: str) -> None:
            self._description = description
