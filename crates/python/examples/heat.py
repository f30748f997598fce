"""The heat equation on a square, in NumPy or CuPy. Any number of ranks prints the same.

python -m allcomm -n 4 heat.py [--gpu]
"""

import argparse
import importlib

import allcomm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cells", type=int, default=256, help="along each side")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--gpu", action="store_true", help="use CuPy")
options = parser.parse_args()

world = allcomm.init()
xp = importlib.import_module("cupy" if options.gpu else "numpy")
if options.gpu:
    xp.cuda.Device(world.gpu()).use()

grid = allcomm.Grid(world, [options.cells] * 2, periodic=True)
halo = grid.halo(width=1, stencil="star")

# The heat starts in a small square in the middle.
rows, columns = grid.owned
y = xp.arange(rows.start, rows.stop) / options.cells - 0.5
x = xp.arange(columns.start, columns.stop) / options.cells - 0.5
heat = xp.zeros(halo.shape)
heat[halo.owned] = (abs(y)[:, None] < 0.1) & (abs(x) < 0.1)

for _ in range(options.steps):
    halo.exchange(heat)
    around = heat[:-2, 1:-1] + heat[2:, 1:-1] + heat[1:-1, :-2] + heat[1:-1, 2:]
    heat[halo.owned] += 0.2 * (around - 4 * heat[halo.owned])

own = heat[halo.owned].copy()
total = world.exact_sum(own)
peak = world.all_reduce_scalar(float(own.max()), "max")
if world.rank == 0:
    print(f"total heat {total:.9f}, peak {peak!r}")
