"""PyTorch's collectives on lists of tensors, as the communicator's on flat arrays."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._communicator import Communicator

_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_NAMES |= {"BAND": "bitand", "BOR": "bitor", "BXOR": "bitxor", "PREMUL_SUM": "scaled"}
# By number, since comparing PyTorch's enumerations takes microseconds.
_OPERATORS = {int(getattr(ReduceOp, theirs)): ours for theirs, ours in _NAMES.items()}
_ON_BOOLS = {"sum": "bitor", "max": "bitor", "prod": "bitand", "min": "bitand"}


def flat(tensor: Tensor) -> Tensor:
    """Its elements in one run: a view if they are one, and else a copy."""
    if tensor.requires_grad or tensor.dim() != 1 or not tensor.is_contiguous():
        tensor = tensor.detach().contiguous().view(-1)
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def moved(tensor: Tensor) -> Tensor:
    """`flat`, for a call that only moves data, and so takes the 8-bit floats too."""
    run = flat(tensor)
    return run.view(torch.uint8) if run.itemsize == 1 and run.is_floating_point() else run


def store(run: Tensor, tensor: Tensor) -> None:
    """Gives a tensor the elements of a run, unless that is a view of it."""
    if run is not tensor and run.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(run.view(tensor.dtype).view(tensor.shape))


def _store_parts(run: Tensor, tensors: Sequence[Tensor]) -> None:
    for part, tensor in zip(run.split(_counts(tensors)), tensors, strict=True):
        store(part, tensor)


def _counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _apart(src: Tensor, dst: Tensor) -> Tensor:
    """The source, or a copy if it overlaps the destination."""
    gap = dst.data_ptr() - src.data_ptr()
    return src.clone() if -dst.nbytes < gap < src.nbytes else src


def _operands(tensor: Tensor, op: Any) -> tuple[Tensor, str]:
    """What to reduce, and with which of our operators."""
    name, run = _OPERATORS[int(getattr(op, "op", op))], flat(tensor)
    if name == "scaled":
        name, run = "sum", (run * op.__getstate__()[1]).to(run.dtype)
    return run, _ON_BOOLS.get(name, name) if run.dtype is torch.bool else name


def _check_parts(world: Communicator, tensors: Sequence[Tensor], like: Tensor) -> None:
    if len(tensors) != world.size:
        raise ValueError(f"the list has {len(tensors)} tensors, for {world.size} ranks")
    if other := {tensor.dtype for tensor in tensors} - {like.dtype}:
        raise TypeError(f"one tensor holds {like.dtype}, and another {other.pop()}")


def _joined(world: Communicator, tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    _check_parts(world, tensors, like)
    return torch.cat([moved(tensor) for tensor in tensors])


def _room(world: Communicator, tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    _check_parts(world, tensors, like)
    return moved(like.new_empty(sum(_counts(tensors))))


def all_reduce(world: Communicator, tensor: Tensor, op: Any) -> None:
    if tensor.is_sparse:
        return _all_reduce_sparse(world, tensor, op)
    try:
        run, name = _operands(tensor, op)
    except Exception as mistake:
        world._refuse("all_reduce", mistake)
    store(world.all_reduce(run, name), tensor)


def _all_reduce_sparse(world: Communicator, tensor: Tensor, op: Any) -> None:
    with world._together("all_gather_value"):
        if getattr(op, "op", op) != ReduceOp.SUM:
            raise ValueError("sparse tensors can only be summed")
        own = tensor.detach().coalesce().cpu()
    first, *rest = world.all_gather_object(own)
    with torch.no_grad():
        tensor.copy_(sum(rest, first).coalesce())


def reduce(world: Communicator, tensor: Tensor, op: Any, root: int) -> None:
    with world._together("reduce"):
        run, name = _operands(tensor, op)
    if world.reduce(run, name, root) is not None:
        store(run, tensor)


def broadcast(world: Communicator, tensor: Tensor, root: int) -> None:
    with world._together("broadcast"):
        run = moved(tensor)
    world.broadcast(run, root)
    if world.rank != root:
        store(run, tensor)


def all_gather_single(world: Communicator, out: Tensor, tensor: Tensor) -> None:
    with world._together("all_gather"):
        src, dst = moved(tensor), moved(out)
        is_in_place = src.data_ptr() == dst.data_ptr() + world.rank * src.nbytes
    store(world.all_gather(src if is_in_place else _apart(src, dst), dst), out)


def all_gather(world: Communicator, outs: Sequence[Tensor], tensor: Tensor) -> None:
    is_even = len(set(_counts(outs))) == 1
    with world._together("all_gather"):
        src, dst = moved(tensor), _room(world, outs, tensor)
    if is_even:
        world.all_gather(src, dst)
    else:
        world.all_gather_varying(src, dst, _counts(outs))
    _store_parts(dst, outs)


def gather_single(world: Communicator, out: Tensor, tensor: Tensor, root: int) -> None:
    with world._together("gather"):
        src, dst = moved(tensor), moved(out) if world.rank == root else None
    world.gather(src if dst is None else _apart(src, dst), dst, root)
    if dst is not None:
        store(dst, out)


def gather(world: Communicator, outs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    with world._together("gather_varying"):
        src, dst = moved(tensor), _room(world, outs, tensor) if world.rank == root else None
    world.gather_varying(src, dst, _counts(outs), root)
    if dst is not None:
        _store_parts(dst, outs)


def scatter(world: Communicator, out: Tensor, tensors: Sequence[Tensor], root: int) -> None:
    with world._together("scatter_varying"):
        src, dst = _joined(world, tensors, out) if world.rank == root else None, moved(out)
    store(world.scatter_varying(src, dst, _counts(tensors), root), out)


def reduce_scatter_single(world: Communicator, out: Tensor, tensor: Tensor, op: Any) -> None:
    with world._together("reduce_scatter"):
        (src, name), dst = _operands(tensor, op), flat(out)
    store(world.reduce_scatter(_apart(src, dst), dst, name), out)


def reduce_scatter(world: Communicator, out: Tensor, tensors: Sequence[Tensor], op: Any) -> None:
    with world._together("reduce_scatter"):
        whole, counts = _joined(world, tensors, out).view(out.dtype), _counts(tensors)
        if out.numel() != counts[world.rank]:
            raise ValueError(f"the output has {out.numel()} elements, not {counts[world.rank]}")
    if len(set(counts)) == 1:
        return reduce_scatter_single(world, out, whole, op)
    all_reduce(world, whole, op)
    store(whole.split(counts)[world.rank], out)


def all_to_all_single(
    world: Communicator, out: Tensor, tensor: Tensor, rows: Sequence[Sequence[int]]
) -> None:
    """`rows` are those from each rank and those to each. An empty list means equal parts."""

    def counts(whole: Tensor, rows: Sequence[int]) -> list[int]:
        rows = rows or [len(whole) // world.size] * world.size
        if sum(rows) != len(whole):
            raise ValueError(f"a tensor of {len(whole)} rows can't be split into {list(rows)}")
        return [count * math.prod(whole.shape[1:]) for count in rows]

    with world._together("all_to_all_varying"):
        src, dst = moved(tensor), moved(out)
        sent, received = counts(tensor, rows[1]), counts(out, rows[0])
    store(world.all_to_all_varying(_apart(src, dst), dst, sent, received), out)


def all_to_all(world: Communicator, outs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    with world._together("all_to_all_varying"):
        src, dst = _joined(world, tensors, tensors[0]), _room(world, outs, tensors[0])
    _store_parts(world.all_to_all_varying(src, dst, _counts(tensors), _counts(outs)), outs)
