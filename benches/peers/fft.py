"""Times unmodified mpi4py-fft with and without the preloaded library.

    python3 fft.py SECONDS liballcomm_preload.so GRID[,GRID...] mpirun -n 16

A grid is 64 for a cube, or 96x80x72. It holds complex doubles, and is cut into pencils. Each grid
has two rows: a forward and a backward transform, and their four transposes alone. The JSON is that
of `allcomm bench`, and a size is that of the whole grid.

The program starts the job itself, with the command that follows the grids. The two sides' launches
alternate, and each gives a row so many SECONDS. A time is the slowest rank's, in the median round
of the median launch.
"""

import importlib
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

LAUNCHES = 3
WARM_UP_ROUNDS = 2
MIN_ROUNDS = 5
# The result of a transform is right if it is this near to the exact one, whose greatest value is 1.
TOLERANCE = 1e-10
# The input is a plane wave with so many periods along each axis.
PERIODS = (1, 2, 3)

Row = dict[str, Any]


class Grid:
    """One rank's part of a transform."""

    def __init__(self, name: str, seconds: float) -> None:
        self.mpi = importlib.import_module("mpi4py.MPI")
        self.world = self.mpi.COMM_WORLD
        self.name = name
        self.seconds = seconds
        lengths = [int(length) for length in name.split("x")]
        self.shape = lengths * 3 if len(lengths) == 1 else lengths
        mpi4py_fft = importlib.import_module("mpi4py_fft")
        self.fft = mpi4py_fft.PFFT(self.world, self.shape, dtype=np.complex128)

    def indices(self, *, is_transformed: bool) -> Any:
        """The global indices of this rank's cells along each axis, which broadcast to its block."""
        return np.ogrid[self.fft.local_slice(is_transformed)]

    def row(self, kind: str, prepare: Callable[[], None], work: Callable[[], None]) -> Row:
        """Times rounds of `work`, each after `prepare`, until the time is up."""
        times: list[float] = []
        deadline = time.monotonic() + self.seconds
        # Rank 0's clock decides for all.
        while len(times) < WARM_UP_ROUNDS + MIN_ROUNDS or self.world.bcast(
            time.monotonic() < deadline
        ):
            prepare()
            self.world.Barrier()
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
            self.world.Barrier()
        slowest = np.array(times[WARM_UP_ROUNDS:])
        self.world.Allreduce(self.mpi.IN_PLACE, slowest, self.mpi.MAX)
        return {
            "collective": f"{kind}, grid of {self.name}",
            "bytes": math.prod(self.shape) * np.dtype(np.complex128).itemsize,
            "time_us": float(np.median(slowest)) * 1e6,
        }

    def expect(self, found: Any, expected: Any, what: str) -> None:
        if not np.allclose(found, expected, rtol=0, atol=TOLERANCE):
            print(f"wrong result of {what}, on the grid of {self.name}", file=sys.stderr)
            self.world.Abort(1)

    def transform_row(self) -> Row:
        forward = self.fft.forward
        backward = self.fft.backward
        axes = zip(self.indices(is_transformed=False), PERIODS, self.shape, strict=True)
        wave = np.exp(2j * np.pi * sum(index * periods / len_ for index, periods, len_ in axes))
        frequencies = zip(self.indices(is_transformed=True), PERIODS, strict=True)
        peak = math.prod(index == periods for index, periods in frequencies)
        self.expect(forward(wave), peak, "the forward transform")

        def prepare() -> None:
            forward.input_array[...] = wave

        def work() -> None:
            # The one's output array is the other's input array.
            forward()
            backward()

        row = self.row("transforms", prepare, work)
        self.expect(backward.output_array, wave, "the two transforms")
        return row

    def cell_numbers(self, *, is_transformed: bool) -> Any:
        indices = self.indices(is_transformed=is_transformed)
        return np.ravel_multi_index(indices, self.shape).astype(np.complex128)

    def transposes_row(self) -> Row:
        first, second = self.fft.transfer
        numbers = self.cell_numbers(is_transformed=False)
        start = np.empty_like(numbers)
        middle = np.zeros(first.subshapeB, np.complex128)
        end = np.zeros(second.subshapeB, np.complex128)
        middle_again = np.zeros_like(middle)
        back = np.zeros_like(numbers)

        def prepare() -> None:
            start[...] = numbers

        def work() -> None:
            first.forward(start, middle)
            second.forward(middle, end)
            second.backward(end, middle_again)
            first.backward(middle_again, back)

        row = self.row("transposes", prepare, work)
        self.expect(end, self.cell_numbers(is_transformed=True), "the forward transposes")
        self.expect(back, numbers, "the backward transposes")
        return row


def run_rank(seconds: float, grids: str) -> None:
    # This is mpi4py's fastest setting.
    importlib.import_module("mpi4py").rc.thread_level = "single"
    rows: list[Row] = []
    for name in grids.split(","):
        grid = Grid(name, seconds)
        rows += [grid.transform_row(), grid.transposes_row()]
        grid.fft.destroy()
    if grid.world.rank == 0:
        print(json.dumps(rows))


def compare(seconds: str, library: Path, grids: str, launcher: list[str]) -> None:
    def launch(*variables: str) -> Any:
        rank = [sys.executable, __file__, "rank", seconds, grids]
        return json.loads(subprocess.check_output([*launcher, "env", *variables, *rank]))

    def median_us(launches: list[list[Row]], index: int) -> float:
        return float(statistics.median(rows[index]["time_us"] for rows in launches))

    ours: list[list[Row]] = []
    theirs: list[list[Row]] = []
    for _ in range(LAUNCHES):
        ours.append(launch(f"LD_PRELOAD={library}"))
        theirs.append(launch())
    rows = []
    for index, row in enumerate(ours[0]):
        peer = {"name": "mpi", "time_us": median_us(theirs, index)}
        rows.append({**row, "time_us": median_us(ours, index), "peers": [peer]})
    print(json.dumps({"rows": rows}))


def main() -> None:
    match sys.argv[1:]:
        case ["rank", seconds, grids]:
            run_rank(float(seconds), grids)
        case [seconds, library, grids, *launcher] if launcher:
            compare(seconds, Path(library).resolve(strict=True), grids, launcher)
        case _:
            sys.exit(__doc__)


main()
