"""Joins the job twice, and has the first rank print the sum of all ranks' numbers each time."""

import allcomm

for _ in range(2):
    world = allcomm.init()
    total = world.all_reduce_scalar(world.rank + 1, "sum")
    if world.rank == 0:
        print(f"{world.size} ranks sum to {total}, HAS_MPI={allcomm.HAS_MPI}")
