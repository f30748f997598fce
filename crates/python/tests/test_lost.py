"""A job fails if it has lost a message or ignored a failure, whatever the program returns."""

from pathlib import Path

import allcomm
import numpy as np
import pytest
from ranks import fails_at_exit, on_ranks, run

SEND = "if world.rank: world.send(numpy.ones(3), 0, 7)\n"
UNEQUAL = "world.start_all_reduce(numpy.ones(1 + world.rank))\n"
ACCUMULATE = "halo = allcomm.Grid(world, [4], True).halo(); halo.start_accumulate(numpy.ones(4))\n"
RECEIVE = "else: request = world.start_receive(numpy.ones(3), 1, 7)\n"

LOSSES = {
    "a message": (SEND, "receiv"),
    "a dropped receive": (SEND + RECEIVE + "world.barrier(); request = None\n", "receiv"),
    "a receive that is still held": (SEND + RECEIVE, "receiv"),
    "a dropped collective": (UNEQUAL, "same count"),
    "a collective that is still held": ("request = " + UNEQUAL, "same count"),
    "a dropped accumulation": (ACCUMULATE + "del halo\n", "accumulat"),
    "an accumulation that is still held": (ACCUMULATE, "accumulat"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_what_is_lost_fails_the_job(loss: str) -> None:
    code, words = LOSSES[loss]
    fails_at_exit(2, code + "try: world.barrier()\nexcept allcomm.Error: pass", words)


@pytest.mark.parametrize("pause", [0, 0.02, 0.5])
def test_a_short_message_to_a_rank_that_has_exited_fails_the_job(pause: float) -> None:
    code = f"""
pid = world.broadcast_object(os.getpid())
if world.rank:
    while os.path.exists(f"/proc/{{pid}}"):
        time.sleep(0.001)
    time.sleep({pause})
    world.send(b"late", 0)
"""
    err = run(2, code, succeeds=False).stderr
    assert "PeerLeftError" in err or "without receiving 1 message(s)" in err, err


@on_ranks(2)
def test_a_message_can_be_discarded_and_a_receive_left_unmatched(
    world: allcomm.Communicator,
) -> None:
    if world.rank:
        world.send(np.ones(1 << 18), 0, 7)
        world.send_object("unwanted", 0, 8)
        world.send(np.full(2, 5.0), 0, 7)
        world.send(b"left over", 0, 10)
    else:
        assert world.discard(1, 7) == (1, 7, 1 << 18)
        assert world.discard(allcomm.ANY, allcomm.ANY).tag == 8
        got = np.zeros(2)
        world.receive(got, 1, 7)
        assert got.tolist() == [5, 5]
        world.start_receive(got, allcomm.ANY, 9)
        world.discard_rest()
    world.barrier()


def test_an_ignored_timeout_fails_the_job_and_keeps_its_files(tmp_path: Path) -> None:
    code = f"""
world = allcomm.init(timeout=1)
if world.rank == 2:
    time.sleep(1000)
log = open("{tmp_path}/" + str(world.rank), "w")
try:
    world.barrier()
except TimeoutError as error:
    log.write(str(error.ranks))
"""
    assert "ending the job" in run(3, code, succeeds=False).stderr
    assert "(2,)" in {log.read_text() for log in tmp_path.iterdir()}


def test_the_other_ranks_finish_their_work_after_a_loss() -> None:
    code = SEND + "world.barrier()\nif world.rank: time.sleep(4); print('saved', flush=True)"
    assert "saved" in run(2, code, succeeds=False).stdout


def test_the_programs_own_status_is_kept() -> None:
    code = SEND + "world.barrier()\nif not world.rank: sys.exit(7)\ntime.sleep(1000)"
    assert "rank 0 exited with status 7" in run(2, code, succeeds=False).stderr
