"""PyTorch's collectives, as the communicator's on contiguous tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._communicator import Communicator
from .._native import Collective
from . import _shapes


@dataclass(frozen=True, slots=True)
class Operator:
    """One of our operators by its `name`, and a `factor` by which each rank first scales."""

    name: str
    factor: float | Tensor | None = None


_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_NAMES |= {"BAND": "bitand", "BOR": "bitor", "BXOR": "bitxor"}
# They are found by number, since comparing PyTorch's enumerations takes microseconds.
_OPERATORS = {int(getattr(ReduceOp, theirs)): Operator(ours) for theirs, ours in _NAMES.items()}
_PREMUL_SUM = int(ReduceOp.RedOpType.PREMUL_SUM)
# PyTorch takes these operators on booleans as logical ones.
_ON_BOOLS = {"sum": "bitor", "max": "bitor", "prod": "bitand", "min": "bitand"}


def operator_of(op: Any) -> Operator:
    """Converts a `ReduceOp`. One that we lack becomes a name that the call refuses on all ranks."""
    number = int(getattr(op, "op", op))
    if number == _PREMUL_SUM:
        _, factor = op.__getstate__()
        return Operator("sum", factor)
    return _OPERATORS.get(number) or Operator(f"ReduceOp {number}")


def dense(tensor: Tensor) -> Tensor:
    """Returns the tensor in C order: a view if it is in that order, and else a copy."""
    if tensor.requires_grad or not tensor.is_contiguous():
        tensor = tensor.detach().contiguous()
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def store(contiguous: Tensor, tensor: Tensor) -> None:
    """Gives a tensor the elements of a contiguous one, unless that is a view of it."""
    if contiguous is not tensor and contiguous.data_ptr() != tensor.data_ptr():
        overwrite(tensor, contiguous.view(tensor.shape))


def overwrite(tensor: Tensor, source: Tensor) -> None:
    # A sparse tensor that has been detached gets new memory of its own from a copy.
    with torch.no_grad():
        (tensor if tensor.is_sparse else tensor.detach()).copy_(source)


def _store_parts(contiguous: Tensor, tensors: Sequence[Tensor]) -> None:
    for part, tensor in zip(contiguous.split(_counts(tensors)), tensors, strict=True):
        store(part, tensor)


def _counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.shape for tensor in tensors}) == 1


def _apart(src: Tensor, dst: Tensor) -> Tensor:
    """Returns the source, or a copy if it overlaps the destination."""
    gap = dst.data_ptr() - src.data_ptr()
    return src.clone() if -dst.nbytes < gap < src.nbytes else src


def _operands(tensor: Tensor, op: Operator) -> tuple[Tensor, str]:
    """Returns what to reduce, and the name of our operator for that."""
    contiguous = dense(tensor)
    if op.factor is not None:
        contiguous = (contiguous * op.factor).to(contiguous.dtype).view(contiguous.shape)
    if contiguous.dtype is torch.bool:
        return contiguous, _ON_BOOLS.get(op.name, op.name)
    return contiguous, op.name


def _check_parts(world: Communicator, tensors: Sequence[Tensor], like: Tensor) -> None:
    if len(tensors) != world.size:
        raise ValueError(f"the list has {len(tensors)} tensors, for {world.size} ranks")
    if other := {tensor.dtype for tensor in tensors} - {like.dtype}:
        raise TypeError(f"one tensor holds {like.dtype}, and another {other.pop()}")


def _joined(world: Communicator, tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    _check_parts(world, tensors, like)
    pieces = [dense(tensor).view(-1) for tensor in tensors]
    if like.itemsize == 1:
        # PyTorch can't join all of the 8-bit floats.
        return torch.cat([piece.view(torch.uint8) for piece in pieces]).view(like.dtype)
    return torch.cat(pieces)


def _room(world: Communicator, tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    _check_parts(world, tensors, like)
    return like.new_empty(sum(_counts(tensors)))


def all_reduce(world: Communicator, tensor: Tensor, op: Operator) -> None:
    if tensor.is_sparse:
        return _all_reduce_sparse(world, tensor, op)
    try:
        contiguous, name = _operands(tensor, op)
    except Exception as mistake:
        world._refuse(Collective.ALL_REDUCE, mistake)
    store(world.all_reduce(contiguous, name), tensor)


def _all_reduce_sparse(world: Communicator, tensor: Tensor, op: Operator) -> None:
    with world._together(Collective.ALL_REDUCE):
        if op.name != "sum" or op.factor is not None:
            raise ValueError("sparse tensors can only be summed")
        own = tensor.detach().coalesce().cpu()
    _shapes.agree(world, Collective.ALL_REDUCE, [tensor])
    first, *rest = world.all_gather_object(own)
    overwrite(tensor, sum(rest, first).coalesce())


def reduce(world: Communicator, tensor: Tensor, op: Operator, root: int) -> None:
    with world._together(Collective.REDUCE):
        contiguous, name = _operands(tensor, op)
    if world.reduce(contiguous, name, root) is not None:
        store(contiguous, tensor)


def broadcast(world: Communicator, tensor: Tensor, root: int) -> None:
    with world._together(Collective.BROADCAST):
        contiguous = dense(tensor)
    world.broadcast(contiguous, root)
    if world.rank != root:
        store(contiguous, tensor)


def all_gather_single(world: Communicator, out: Tensor, tensor: Tensor) -> None:
    with world._together(Collective.ALL_GATHER):
        src = dense(tensor)
        dst = dense(out)
        is_in_place = src.data_ptr() == dst.data_ptr() + world.rank * src.nbytes
    store(world.all_gather(src if is_in_place else _apart(src, dst), dst), out)


def all_gather(world: Communicator, outs: Sequence[Tensor], tensor: Tensor) -> None:
    with world._together(Collective.ALL_GATHER):
        dst = _room(world, outs, tensor)
        _shapes.check_own(tensor, outs[world.rank])
        src = dense(tensor)
    if _are_alike(outs):
        world.all_gather(src.view(outs[0].shape), dst)
    else:
        _shapes.agree(world, Collective.ALL_GATHER, outs)
        world.all_gather_varying(src.view(-1), dst, _counts(outs))
    _store_parts(dst, outs)


def gather_single(world: Communicator, out: Tensor, tensor: Tensor, root: int) -> None:
    with world._together(Collective.GATHER):
        src = dense(tensor)
        dst = dense(out) if world.rank == root else None
    world.gather(src if dst is None else _apart(src, dst), dst, root)
    if dst is not None:
        store(dst, out)


def gather(world: Communicator, outs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    sent = world.gather(_shapes.of([tensor]), _shapes.room(world.size), root)
    with world._together(Collective.GATHER_VARYING):
        src = dense(tensor).view(-1)
        dst = None
        if sent is not None:
            dst = _room(world, outs, tensor)
            _shapes.check_sent(sent, outs)
    world.gather_varying(src, dst, _counts(outs), root)
    if dst is not None:
        _store_parts(dst, outs)


def scatter(world: Communicator, out: Tensor, tensors: Sequence[Tensor], root: int) -> None:
    with world._together(Collective.SCATTER):
        src = _joined(world, tensors, out) if world.rank == root else None
    sent = world.scatter(_shapes.of(tensors), _shapes.room(1), root)
    with world._together(Collective.SCATTER_VARYING):
        _shapes.check_sent(sent, [out], root)
        dst = dense(out).view(-1)
    store(world.scatter_varying(src, dst, _counts(tensors), root), out)


def reduce_scatter_single(world: Communicator, out: Tensor, tensor: Tensor, op: Operator) -> None:
    with world._together(Collective.REDUCE_SCATTER):
        src, name = _operands(tensor, op)
        dst = dense(out)
    store(world.reduce_scatter(_apart(src, dst), dst, name), out)


def reduce_scatter(
    world: Communicator, out: Tensor, tensors: Sequence[Tensor], op: Operator
) -> None:
    with world._together(Collective.REDUCE_SCATTER):
        whole, name = _operands(_joined(world, tensors, out), op)
        _shapes.check_own(out, tensors[world.rank])
        dst = dense(out).view(tensors[world.rank].shape)
    if _are_alike(tensors):
        store(world.reduce_scatter(whole, dst, name), out)
    else:
        _shapes.agree(world, Collective.REDUCE_SCATTER, tensors)
        store(world.all_reduce(whole, name).split(_counts(tensors))[world.rank], out)


def all_to_all_single(
    world: Communicator,
    out: Tensor,
    tensor: Tensor,
    rows_received: Sequence[int],
    rows_sent: Sequence[int],
) -> None:
    """The lists give the rows from and to each rank. An empty list means equal parts."""

    def counts(whole: Tensor, rows: Sequence[int]) -> list[int]:
        rows = rows or [len(whole) // world.size] * world.size
        if sum(rows) != len(whole):
            raise ValueError(f"a tensor of {len(whole)} rows can't be split into {list(rows)}")
        return [count * math.prod(whole.shape[1:]) for count in rows]

    with world._together(Collective.ALL_TO_ALL_VARYING):
        src = dense(tensor)
        dst = dense(out)
        sent = counts(tensor, rows_sent)
        received = counts(out, rows_received)
    store(world.all_to_all_varying(_apart(src, dst), dst, sent, received), out)


def all_to_all(world: Communicator, outs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    with world._together(Collective.ALL_TO_ALL):
        src = _joined(world, tensors, tensors[0])
        dst = _room(world, outs, tensors[0])
    sent = world.all_to_all(_shapes.of(tensors), _shapes.room(world.size))
    with world._together(Collective.ALL_TO_ALL_VARYING):
        _shapes.check_sent(sent, outs)
    _store_parts(world.all_to_all_varying(src, dst, _counts(tensors), _counts(outs)), outs)
