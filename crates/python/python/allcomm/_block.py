"""A box of a global array, and how it lies in one rank's array."""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from ._arrays import parse_order


class Block:
    """A box of the cells of a global array of 1 to 4 axes: one end of a `Redistribution`.

    `cells` has a slice or a range of global indices for each axis, such as `numpy.s_[8:16, :64]`.
    An `order` of "C" or "F" is that of an array with the global axes. A tuple of axes means a
    C-ordered array like `whole[cells].transpose(order)`.

    The array has `ghosts` more cells on both sides of each axis, and then `padding` more at its
    end. Those are given for all axes or for each global one, and keep their values.

    >>> block = Block([range(8, 16), range(64)], order=(1, 0), ghosts=1)
    >>> block.shape
    (66, 10)
    """

    def __init__(
        self,
        cells: slice | range | Sequence[slice | range],
        *,
        order: str | Sequence[int] = "C",
        ghosts: int | Sequence[int] = 0,
        padding: int | Sequence[int] = 0,
    ) -> None:
        by_axis = [cells] if isinstance(cells, slice | range) else cells
        self._bounds = [_bounds_of(indices) for indices in by_axis]
        axes = range(len(self._bounds))
        self.cells: tuple[slice, ...] = tuple(slice(start, stop) for start, stop in self._bounds)
        """Its cells, as an index into the global array."""
        self.ghosts: tuple[int, ...] = _widths("ghosts", ghosts, len(axes))
        self.padding: tuple[int, ...] = _widths("padding", padding, len(axes))

        self.order: str | tuple[int, ...]
        if isinstance(order, str):
            self.order = parse_order(order)
            array_axes = list(axes)
        else:
            array_axes = [operator.index(axis) for axis in order]
            self.order = tuple(array_axes)
            if sorted(array_axes) != list(axes):
                raise ValueError(f"the order {self.order} must list each of {len(axes)} axes once")
        self._is_fortran = self.order == "F"
        self._slowest_first = array_axes[::-1] if self._is_fortran else array_axes

        shape = []
        owned = []
        for axis in array_axes:
            start, stop = self._bounds[axis]
            end = self.ghosts[axis] + stop - start
            owned.append(slice(self.ghosts[axis], end))
            shape.append(end + self.ghosts[axis] + self.padding[axis])
        self.shape: tuple[int, ...] = tuple(shape)
        """The shape of the rank's array."""
        self.owned: tuple[slice, ...] = tuple(owned)
        """Its cells, as an index into that array."""

    def __repr__(self) -> str:
        cells = ", ".join(f"{start}:{stop}" for start, stop in self._bounds)
        return f"Block([{cells}], order={self.order!r}, shape={self.shape})"


def _bounds_of(indices: slice | range) -> tuple[int, int]:
    """Returns where the cells of one axis start and stop."""
    if not isinstance(indices, slice | range):
        raise TypeError(f"a block's cells are slices or ranges, and not {indices!r}")
    if indices.stop is None or indices.step not in (None, 1):
        raise ValueError(f"a block's cells need a stop, and a step of 1, unlike {indices}")
    start = operator.index(indices.start or 0)
    stop = operator.index(indices.stop)
    if not 0 <= start <= stop:
        raise ValueError(f"a block's cells count up from 0, unlike {indices}")
    return start, stop


def _widths(what: str, given: Any, axes: int) -> tuple[int, ...]:
    """Returns a width for each of the `axes`, `given` either those or one for all."""
    by_axis = [given] * axes if isinstance(given, Integral) else given
    widths = tuple(operator.index(width) for width in by_axis)
    if len(widths) != axes or min(widths, default=0) < 0:
        raise ValueError(f"{what} is {given}, and needs a width of 0 or more for {axes} axes")
    return widths
