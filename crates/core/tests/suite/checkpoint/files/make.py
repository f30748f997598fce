"""Saves the files that are NumPy's. `written.npy` is allcomm's, and is never made again."""

from pathlib import Path
from typing import Any

import numpy as np


def save(name: str, version: int, array: Any) -> None:
    with Path(__file__).with_name(f"version_{version}_{name}.npy").open("wb") as file:
        np.lib.format.write_array(file, array, version=(version, 0))


places = np.arange(60).reshape(3, 4, 5)
matrices = np.arange(360).reshape(3, 4, 5, 2, 3)
save("big_endian_complex", 1, (places + 0.5j).astype(">c8"))
save("fortran_bool", 2, np.asfortranarray(places % 3 > 0))
save("fortran_big_endian_matrices", 3, matrices.astype(">i2", order="F"))
