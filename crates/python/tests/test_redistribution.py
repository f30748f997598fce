"""Redistributions, beside NumPy's slices of the whole array."""

import itertools
from typing import Any

import allcomm
import numpy as np
import pytest
from ranks import mistake_of, on_ranks

CELLS = (7, 6, 5)


def part_of(whole: Any, block: allcomm.Block, filler: int = -1) -> Any:
    """Returns the array that a rank has for `block`, with `filler` around its cells."""
    array = np.full(block.shape, filler, whole.dtype, order="F" if block.order == "F" else "C")
    cells = whole[block.cells]
    array[block.owned] = cells if isinstance(block.order, str) else cells.transpose(block.order)
    return array


def slab(world: allcomm.Communicator, axis: int, **options: Any) -> allcomm.Block:
    cells = [slice(length) for length in CELLS]
    first, last = (CELLS[axis] * rank // world.size for rank in (world.rank, world.rank + 1))
    cells[axis] = slice(first, last)
    return allcomm.Block(cells, **options)


@on_ranks(3)
def test_every_order_goes_there_and_back(world: allcomm.Communicator) -> None:
    whole = np.arange(np.prod(CELLS)).reshape(CELLS) * (1 + 1j)
    orders = ["C", " f", *itertools.permutations(range(3))]
    for had, wanted in itertools.product(orders, orders):
        have = slab(world, 0, order=had, ghosts=[1, 0, 2])
        want = slab(world, 2, order=wanted, padding=1)
        plan = allcomm.Redistribution(world, have, want, complex)
        there = part_of(whole * 0, want)
        plan.forward(part_of(whole, have, filler=-2), there)
        assert (there == part_of(whole, want)).all()
        back = part_of(whole * 0, have)
        plan.backward(there, back)
        assert (back == part_of(whole, have)).all()


@on_ranks(2)
def test_started_fields_may_be_shared_strided_or_flat(world: allcomm.Communicator) -> None:
    whole = np.arange(np.prod(CELLS), dtype="i4").reshape(CELLS)
    plan = allcomm.Redistribution(world, slab(world, 0), slab(world, 1, order=(1, 2, 0)), "i4")
    shared = world.shared_array(plan.have.shape, "i4")
    shared[...] = part_of(whole, plan.have)
    strided = np.zeros((*plan.want.shape, 2), "i4")
    flat = np.zeros(np.prod(plan.want.shape), "i4")
    expected = part_of(whole, plan.want)
    plan.start_forward_many([shared, (2 * shared).ravel()], [strided[..., 0], flat]).wait()
    assert (strided[..., 0] == expected).all() and not strided[..., 1].any()
    assert (flat == 2 * expected.ravel()).all()
    plan.start_backward(flat, shared).wait()
    assert (shared == 2 * part_of(whole, plan.have)).all()


@on_ranks(2)
def test_a_grids_field_reaches_every_rank(world: allcomm.Communicator) -> None:
    whole = np.arange(24.0).reshape(4, 6)
    grid = allcomm.Grid(world, whole.shape, order="F")
    halo = grid.halo(2)
    field = np.zeros(halo.shape, order="F")
    field[halo.owned] = whole[grid.owned]
    plan = allcomm.Redistribution(world, grid.block(ghosts=2), allcomm.Block(np.s_[:4, :6]))
    gathered = np.zeros_like(whole)
    plan.forward(field, gathered)
    assert (gathered == whole).all()
    with pytest.raises(allcomm.InvalidArgumentError, match="ranks 0 and 1"):
        plan.backward(gathered, field)


@on_ranks(2)
def test_a_block_may_be_empty(world: allcomm.Communicator) -> None:
    whole = np.arange(np.prod(CELLS), dtype=float).reshape(CELLS)
    want = allcomm.Block(np.s_[: 7 * world.rank, :6, :5], order="F")
    plan = allcomm.Redistribution(world, slab(world, 1), want)
    gathered = np.zeros(want.shape, order="F")
    plan.forward(part_of(whole, plan.have), gathered)
    assert (gathered == whole[want.cells]).all()


@on_ranks(2)
def test_a_gather_may_write_over_its_field(world: allcomm.Communicator) -> None:
    halo = allcomm.Halo.indexed(world, 3, [])
    whole = np.arange(6.0) + 10 * world.rank
    halo.gather(whole[1:4], whole, root=1)
    assert world.rank == 0 or whole.tolist() == [1, 2, 3, 11, 12, 13]
    halo.scatter(whole, whole[2:5], root=1)
    assert whole[2:5].tolist() == ([11, 12, 13] if world.rank else [1, 2, 3])


@on_ranks(2)
def test_a_mistake_on_one_rank_is_an_error_on_all(world: allcomm.Communicator) -> None:
    own = range(2 * world.rank, 2 * world.rank + 2)
    with pytest.raises(allcomm.InvalidArgumentError, match=r"\[4\]"):
        allcomm.Redistribution(world, allcomm.Block(own), allcomm.Block(range(5)))
    with mistake_of(world, 1, "allcomm.Block"):
        allcomm.Redistribution(world, own if world.rank else allcomm.Block(own), allcomm.Block(own))

    square = allcomm.Block([own, range(2)], order="F")
    plan = allcomm.Redistribution(world, square, square)
    src = np.ones((2, 2), order="F")
    for words, wrong in {
        "in C order": np.zeros((2, 2)),
        "holds f32": np.zeros((2, 2), "f4", order="F"),
        "shape": np.zeros((1, 4)),
        "in place": src,
    }.items():
        right = np.zeros_like(src)
        with mistake_of(world, 1, words):
            plan.forward(src, wrong if world.rank else right)
        assert not right.any()
    world.close()
    with pytest.raises(allcomm.InvalidArgumentError, match="closed"):
        plan.forward(src, np.zeros_like(src))


@pytest.mark.parametrize(
    ("words", "cells", "options"),
    [
        ("need a stop", np.s_[2:, :3], {}),
        ("step of 1", np.s_[:8:2], {}),
        ("count up", np.s_[:-1], {}),
        ("slices or ranges", (4, 5), {}),
        ("each of 2 axes once", np.s_[:2, :3], {"order": (0, 0)}),
        ("one of C, F", np.s_[:2], {"order": "K"}),
        ("for 2 axes", np.s_[:2, :3], {"ghosts": [1]}),
    ],
)
def test_a_bad_block_is_named(words: str, cells: Any, options: dict[str, Any]) -> None:
    with pytest.raises((ValueError, TypeError), match=words):
        allcomm.Block(cells, **options)
