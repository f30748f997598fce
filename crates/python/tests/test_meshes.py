"""Migrations and halos by ids, against NumPy's serial result."""

import allcomm
import numpy as np
import pytest
from ranks import mistake_of, on_ranks


def check_items(world: allcomm.Communicator) -> None:
    random = np.random.default_rng(1)
    # Rank 0 has no items.
    senders = np.sort(random.integers(1, world.size, 50))
    receivers = random.integers(0, world.size, 50)
    listed = senders == world.rank
    arriving = receivers == world.rank
    plan = allcomm.Migration(world, receivers[listed])
    assert plan.arrived_count == arriving.sum()
    assert plan.counts_by_rank == tuple(np.bincount(senders[arriving], minlength=world.size))
    ranks, indices = plan.origins()
    assert np.array_equal(ranks, senders[arriving])
    assert np.array_equal(np.searchsorted(senders, ranks) + indices, np.flatnonzero(arriving))

    records = np.zeros(50, [("mass", "f4"), ("kind", "i2")])
    records["mass"] = random.random(50)
    for whole in (random.random((50, 2, 3)), random.random(50) < 0.5, records):
        for order in "CF":
            arrived = plan.migrate(np.asarray(whole[listed], order=order))
            assert arrived.dtype == whole.dtype and np.array_equal(arrived, whole[arriving])
            out = np.zeros_like(whole[listed], order=order)[::-1]
            assert plan.reply(arrived, out) is out and np.array_equal(out, whole[listed])

    lengths = random.integers(0, 4, 50)
    entries = random.random((lengths.sum(), 2))
    rows = [
        (np.append(0, lengths[chosen].cumsum()), entries[np.repeat(chosen, lengths)])
        for chosen in (listed, arriving)
    ]
    assert all(map(np.array_equal, plan.migrate_rows(*rows[0]), rows[1]))
    assert all(map(np.array_equal, plan.reply_rows(*rows[1]), rows[0]))


def check_migration_mistakes(world: allcomm.Communicator) -> None:
    is_wrong = world.rank == 1
    wrong_ranks = {"to rank 3": [3], "negative": np.array([-1]), "integers": np.array([1.0])}
    for words, ranks in wrong_ranks.items():
        with mistake_of(world, 1, words):
            allcomm.Migration(world, ranks if is_wrong else [0])
    with world.duplicate() as group:
        plan = allcomm.Migration(group, range(world.size))
        items = np.ones(world.size)
        wrong_outs = {"overlap": items, "holds": items.astype("f4"), "shape": np.ones(9)}
        for words, out in wrong_outs.items():
            with mistake_of(group, 1, words):
                plan.migrate(items, out if is_wrong else None)
        with mistake_of(group, 1, "mask"):
            plan.reply(np.ma.array(items) if is_wrong else items)
        with mistake_of(group, 1, "offsets"):
            plan.migrate_rows([1, 1, 1] if is_wrong else range(world.size + 1), items)
    with pytest.raises(allcomm.InvalidArgumentError, match="closed"):
        plan.migrate(items)


def check_halo(world: allcomm.Communicator) -> None:
    random = np.random.default_rng(2)
    ids = random.integers(0, 2**64, 40, np.uint64)
    owned_ids = ids[random.integers(0, world.size, 40) == world.rank]
    ghost_ids = random.choice(ids, (world.size, 15))[world.rank]
    halo = allcomm.Halo.by_ids(world, owned_ids, ghost_ids.tolist(), "u8")
    field = np.zeros(halo.shape, "u8")
    field[halo.owned] = owned_ids
    halo.exchange(field)
    assert np.array_equal(field, np.concatenate([owned_ids, ghost_ids]))

    with pytest.raises(allcomm.InvalidArgumentError, match="no global order"):
        halo.gather(field, np.zeros(40, "u8"))
    with pytest.raises(allcomm.InvalidArgumentError, match="ranks 0 and 2 both own .* id 0"):
        allcomm.Halo.by_ids(world, [world.rank % 2], [])
    with mistake_of(world, 1, "ghost_ids must be integers"):
        allcomm.Halo.by_ids(world, [world.rank], [2**64] if world.rank == 1 else [])


@on_ranks(3)
def test_items_migrate_and_ghosts_find_their_owners(world: allcomm.Communicator) -> None:
    check_items(world)
    check_migration_mistakes(world)
    check_halo(world)
