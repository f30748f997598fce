"""Grids that relate, and fields of other types than one number."""

import allcomm
import numpy as np
import pytest
from ranks import mistake_of, on_ranks


def padded(whole: np.ndarray, grid: allcomm.Grid, width: int) -> np.ndarray:
    """Returns this rank's field of a `whole` periodic array, whose first axes are the grid's."""
    for axis, owned in enumerate(grid.owned):
        whole = whole.take(range(owned.start - width, owned.stop + width), axis, mode="wrap")
    return whole


def grids_follow_their_parent(world: allcomm.Communicator) -> None:
    fine = allcomm.Grid(world, [8, 3], True, cuts={0: [3, 0, 1, 4]})
    assert fine.owned == (np.s_[0:3, 3:3, 3:4, 4:8][world.rank], slice(0, 3))
    coarse = fine.coarsened([4, 2])
    assert coarse.cells == (2, 2) and fine.cells == (8, 3) and coarse.owner([1, 0]) == 3
    whole = np.arange(4.0).reshape(2, 2)
    halo = coarse.halo(3)
    field = np.zeros(halo.shape)
    halo.scatter(whole, field)
    halo.exchange(field)
    assert (field == padded(whole, coarse, 3)).all()

    along_z = allcomm.Grid(world, [4, 6, 5], ranks=[2, 2, 1])
    assert along_z.staggered([False, True, False]).owned[1] == np.s_[0:3, 3:7][world.rank % 2]
    along_x = along_z.pencils(1).pencils(0)
    assert along_x.ranks == (1, 2, 2) and along_x.coordinates[1:] == along_z.coordinates[:2]
    assert along_z.split_along(0).all_reduce_scalar(world.rank) == 2 + 2 * (world.rank % 2)
    with mistake_of(world, 1, "factors of at least 1"):
        fine.coarsened(0 if world.rank == 1 else 2)


def cells_may_be_arrays(world: allcomm.Communicator, order: str) -> None:
    grid = allcomm.Grid(world, [6, 4], True, order=order)
    halo = grid.halo(1, dtype=(float, 3))
    component_axis = -1 if order == "C" else 0
    ones = np.ones(halo.shape, order=order)
    halo.accumulate(ones)
    assert halo.shape[component_axis] == 3
    assert world.all_reduce_scalar(ones[halo.owned].sum()) == world.all_reduce_scalar(ones.size)

    vectors = np.moveaxis(padded(np.arange(72.0).reshape(6, 4, 3), grid, 1), -1, component_axis)
    flags = padded(np.arange(24, dtype="u1").reshape(6, 4), grid, 1)
    for is_started in [False, True]:
        fields = [np.zeros_like(flags, order=order), np.zeros_like(vectors, order=order)]
        fields[0][1:-1, 1:-1] = flags[1:-1, 1:-1]
        fields[1][halo.owned] = vectors[halo.owned]
        if is_started:
            halo.start_exchange_mixed(*fields)
            halo.finish(*fields)
        else:
            halo.exchange_mixed(*fields)
        assert (fields[0] == flags).all() and (fields[1] == vectors).all()


@on_ranks(4)
def test_related_grids_and_their_fields(world: allcomm.Communicator) -> None:
    grids_follow_their_parent(world)
    for order in "CF":
        cells_may_be_arrays(world, order)
    mesh = allcomm.Halo.indexed(world, 1, [0], ("f4", 3))
    with pytest.raises(allcomm.Error, match=r"holds \[f32; 2\], and the halo \[f32; 3\]"):
        mesh.exchange(np.ones((2, 3 if world.rank else 2), "f4"))
        world.barrier()
