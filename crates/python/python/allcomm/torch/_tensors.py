"""PyTorch's collectives, as the communicator's on contiguous tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._communicator import Communicator
from . import _shapes


@dataclass(frozen=True, slots=True)
class Operator:
    """One of ours by its `name`, and the `factor` by which each rank first scales its tensor."""

    name: str
    factor: float | Tensor | None = None


_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_NAMES |= {"BAND": "bitand", "BOR": "bitor", "BXOR": "bitxor"}
# By number, since comparing PyTorch's enumerations takes microseconds.
_OPERATORS = {int(getattr(ReduceOp, theirs)): Operator(ours) for theirs, ours in _NAMES.items()}
_PREMUL_SUM = int(ReduceOp.RedOpType.PREMUL_SUM)
_ON_BOOLS = {"sum": "bitor", "max": "bitor", "prod": "bitand", "min": "bitand"}


def operator_of(op: Any) -> Operator:
    """For a `ReduceOp` that we lack it is one that the call will refuse, on all ranks."""
    number = int(getattr(op, "op", op))
    if number == _PREMUL_SUM:
        return Operator("sum", op.__getstate__()[1])
    return _OPERATORS.get(number) or Operator(f"ReduceOp {number}")


def dense(tensor: Tensor) -> Tensor:
    """The tensor in C order, with its shape: a view if it is in that order, and else a copy."""
    if tensor.requires_grad or not tensor.is_contiguous():
        tensor = tensor.detach().contiguous()
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def store(run: Tensor, tensor: Tensor) -> None:
    """Gives a tensor the elements of a contiguous one, unless that is a view of it."""
    if run is not tensor and run.data_ptr() != tensor.data_ptr():
        overwrite(tensor, run.view(tensor.shape))


def overwrite(tensor: Tensor, source: Tensor) -> None:
    # A sparse tensor that has been detached gets new memory of its own from a copy.
    with torch.no_grad():
        (tensor if tensor.is_sparse else tensor.detach()).copy_(source)


def _store_parts(run: Tensor, tensors: Sequence[Tensor]) -> None:
    for part, tensor in zip(run.split(_counts(tensors)), tensors, strict=True):
        store(part, tensor)


def _counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.shape for tensor in tensors}) == 1


def _apart(src: Tensor, dst: Tensor) -> Tensor:
    """The source, or a copy if it overlaps the destination."""
    gap = dst.data_ptr() - src.data_ptr()
    return src.clone() if -dst.nbytes < gap < src.nbytes else src


def _operands(tensor: Tensor, op: Operator) -> tuple[Tensor, str]:
    """What to reduce, and with which of our operators."""
    run = dense(tensor)
    if op.factor is not None:
        run = (run * op.factor).to(run.dtype).view(run.shape)
    return run, _ON_BOOLS.get(op.name, op.name) if run.dtype is torch.bool else op.name


def _check_parts(world: Communicator, tensors: Sequence[Tensor], like: Tensor) -> None:
    if len(tensors) != world.size:
        raise ValueError(f"the list has {len(tensors)} tensors, for {world.size} ranks")
    if other := {tensor.dtype for tensor in tensors} - {like.dtype}:
        raise TypeError(f"one tensor holds {like.dtype}, and another {other.pop()}")


def _joined(world: Communicator, tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    _check_parts(world, tensors, like)
    runs = [dense(tensor).view(-1) for tensor in tensors]
    if like.itemsize == 1:
        # PyTorch can't join all of the 8-bit floats.
        return torch.cat([run.view(torch.uint8) for run in runs]).view(like.dtype)
    return torch.cat(runs)


def _room(world: Communicator, tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    _check_parts(world, tensors, like)
    return like.new_empty(sum(_counts(tensors)))


def all_reduce(world: Communicator, tensor: Tensor, op: Operator) -> None:
    if tensor.is_sparse:
        return _all_reduce_sparse(world, tensor, op)
    try:
        run, name = _operands(tensor, op)
    except Exception as mistake:
        world._refuse("all_reduce", mistake)
    store(world.all_reduce(run, name), tensor)


def _all_reduce_sparse(world: Communicator, tensor: Tensor, op: Operator) -> None:
    with world._together("all_reduce"):
        if op.name != "sum" or op.factor is not None:
            raise ValueError("sparse tensors can only be summed")
        own = tensor.detach().coalesce().cpu()
    _shapes.agree(world, "all_reduce", [tensor])
    first, *rest = world.all_gather_object(own)
    overwrite(tensor, sum(rest, first).coalesce())


def reduce(world: Communicator, tensor: Tensor, op: Operator, root: int) -> None:
    with world._together("reduce"):
        run, name = _operands(tensor, op)
    if world.reduce(run, name, root) is not None:
        store(run, tensor)


def broadcast(world: Communicator, tensor: Tensor, root: int) -> None:
    with world._together("broadcast"):
        run = dense(tensor)
    world.broadcast(run, root)
    if world.rank != root:
        store(run, tensor)


def all_gather_single(world: Communicator, out: Tensor, tensor: Tensor) -> None:
    with world._together("all_gather"):
        src, dst = dense(tensor), dense(out)
        is_in_place = src.data_ptr() == dst.data_ptr() + world.rank * src.nbytes
    store(world.all_gather(src if is_in_place else _apart(src, dst), dst), out)


def all_gather(world: Communicator, outs: Sequence[Tensor], tensor: Tensor) -> None:
    with world._together("all_gather"):
        dst = _room(world, outs, tensor)
        _shapes.check_own(tensor, outs[world.rank])
        src = dense(tensor)
    if _are_alike(outs):
        world.all_gather(src.view(outs[0].shape), dst)
    else:
        _shapes.agree(world, "all_gather", outs)
        world.all_gather_varying(src.view(-1), dst, _counts(outs))
    _store_parts(dst, outs)


def gather_single(world: Communicator, out: Tensor, tensor: Tensor, root: int) -> None:
    with world._together("gather"):
        src = dense(tensor)
        dst = dense(out) if world.rank == root else None
    world.gather(src if dst is None else _apart(src, dst), dst, root)
    if dst is not None:
        store(dst, out)


def gather(world: Communicator, outs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    sent = world.gather(_shapes.of([tensor]), _shapes.room(world.size), root)
    with world._together("gather_varying"):
        src = dense(tensor).view(-1)
        dst = None
        if sent is not None:
            dst = _room(world, outs, tensor)
            _shapes.check_sent(sent, outs)
    world.gather_varying(src, dst, _counts(outs), root)
    if dst is not None:
        _store_parts(dst, outs)


def scatter(world: Communicator, out: Tensor, tensors: Sequence[Tensor], root: int) -> None:
    with world._together("scatter"):
        src = _joined(world, tensors, out) if world.rank == root else None
    sent = world.scatter(_shapes.of(tensors), _shapes.room(1), root)
    with world._together("scatter_varying"):
        _shapes.check_sent(sent, [out], root)
        dst = dense(out).view(-1)
    store(world.scatter_varying(src, dst, _counts(tensors), root), out)


def reduce_scatter_single(world: Communicator, out: Tensor, tensor: Tensor, op: Operator) -> None:
    with world._together("reduce_scatter"):
        src, name = _operands(tensor, op)
        dst = dense(out)
    store(world.reduce_scatter(_apart(src, dst), dst, name), out)


def reduce_scatter(
    world: Communicator, out: Tensor, tensors: Sequence[Tensor], op: Operator
) -> None:
    with world._together("reduce_scatter"):
        whole, name = _operands(_joined(world, tensors, out), op)
        _shapes.check_own(out, tensors[world.rank])
        dst = dense(out).view(tensors[world.rank].shape)
    if _are_alike(tensors):
        store(world.reduce_scatter(whole, dst, name), out)
    else:
        _shapes.agree(world, "reduce_scatter", tensors)
        store(world.all_reduce(whole, name).split(_counts(tensors))[world.rank], out)


def all_to_all_single(
    world: Communicator,
    out: Tensor,
    tensor: Tensor,
    rows_received: Sequence[int],
    rows_sent: Sequence[int],
) -> None:
    """An empty list of rows means equal parts."""

    def counts(whole: Tensor, rows: Sequence[int]) -> list[int]:
        rows = rows or [len(whole) // world.size] * world.size
        if sum(rows) != len(whole):
            raise ValueError(f"a tensor of {len(whole)} rows can't be split into {list(rows)}")
        return [count * math.prod(whole.shape[1:]) for count in rows]

    with world._together("all_to_all_varying"):
        src, dst = dense(tensor), dense(out)
        sent = counts(tensor, rows_sent)
        received = counts(out, rows_received)
    store(world.all_to_all_varying(_apart(src, dst), dst, sent, received), out)


def all_to_all(world: Communicator, outs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    with world._together("all_to_all"):
        src = _joined(world, tensors, tensors[0])
        dst = _room(world, outs, tensors[0])
    sent = world.all_to_all(_shapes.of(tensors), _shapes.room(world.size))
    with world._together("all_to_all_varying"):
        _shapes.check_sent(sent, outs)
    _store_parts(world.all_to_all_varying(src, dst, _counts(tensors), _counts(outs)), outs)
