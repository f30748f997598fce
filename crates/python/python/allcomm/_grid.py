"""Regular grids, and the ghost cells of grids and meshes."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from . import _exit, _native
from ._arrays import Array, choice, empty_of, is_fortran
from ._base import describe
from ._communicator import Communicator
from ._errors import Error, InvalidArgumentError


class Halo:
    """One rank's plan of the cells that it shares with its neighbours.

    A field is an array of `shape`, in which `field[halo.owned]` are the rank's own cells. Only
    neighbours take part in an exchange, so a mistake in one ends the communicator on all ranks.
    """

    def __init__(self, world: Communicator, plan: _native.Halo, owned: tuple[slice, ...]) -> None:
        self._world, self._plan = world, plan
        world._halos.add(plan)
        _exit.halos.add(plan)
        self.shape: tuple[int, ...] = tuple(plan.shape())
        self.owned: tuple[slice, ...] = owned

    @classmethod
    def indexed(
        cls, world: Communicator, owned: int, ghost_ids: Iterable[int], dtype: Any = float
    ) -> "Halo":
        """For any mesh. Ids count the owned cells in rank order, and the ghosts follow those."""
        with world._together("indexed halo"):
            plan = _native.Halo(world._handle, empty_of(dtype), owned, list(ghost_ids))
        return cls(world, plan, (slice(0, owned),))

    def _exchange(self, part: str, fields: Sequence[Array], op: str | None) -> None:
        try:
            self._plan.exchange(part, fields, op)
        except Error:
            raise
        except Exception as mistake:
            self._world.abort(why := f"halo exchange: {describe(mistake)}")
            raise InvalidArgumentError(why) from mistake

    def exchange(self, *fields: Array) -> None:
        """Gives the ghosts their owners' values. A rank sets the walls beside its own cells."""
        self._exchange("whole", fields, None)

    def accumulate(self, *fields: Array, op: str = "sum") -> None:
        """The reverse: folds the ghosts into their owners."""
        self._exchange("whole", fields, str(op))

    def start_exchange(self, *fields: Array) -> None:
        """Sends the fields' cells as they are now. They can be used and changed until `finish`."""
        self._exchange("start", fields, None)

    def start_accumulate(self, *fields: Array, op: str = "sum") -> None:
        """The same for an accumulation."""
        self._exchange("start", fields, str(op))

    def finish(self, *fields: Array) -> None:
        """Ends what has been started, into the same fields. Until then no other can start."""
        self._exchange("finish", fields, None)

    def abandon(self) -> None:
        """Gives up the exchange that has been started. For an accumulation, that fails the job."""
        self._plan.abandon()

    def gather(self, field: Array, whole: Array | None = None, root: int = 0) -> None:
        """Copies all ranks' own cells to their places in the root's `whole`."""
        with self._world._together("gather of a field"):
            self._plan.redistribute(True, field, whole, root)

    def scatter(self, whole: Array | None, field: Array, root: int = 0) -> None:
        """The reverse of `gather`."""
        with self._world._together("scatter of a field"):
            self._plan.redistribute(False, field, whole, root)


class Grid:
    """A regular grid of 1 to 4 axes, of which each rank owns a block. All ranks make it together.

    `periodic` and `ranks` are for all axes or for each, and 0 leaves an axis's ranks to the grid.
    `order` is that of fields: "C" or "F".
    """

    def __init__(
        self,
        world: Communicator,
        cells: Sequence[int],
        periodic: bool | Sequence[bool] = False,
        *,
        ranks: int | Sequence[int] = 0,
        order: str = "C",
    ) -> None:
        with world._together("grid"):
            self.cells: tuple[int, ...] = tuple(cells)
            flags = map(bool, self._by_axis("periodic", periodic))
            axes = list(zip(self.cells, flags, self._by_axis("ranks", ranks), strict=True))
            self._world, self._cut = world, _native.Cut(world._handle, axes, is_fortran(order))
        block = self._cut.block(world.rank)
        self.ranks: tuple[int, ...] = tuple(axis[0] for axis in block)
        """The ranks along each axis."""
        self.coordinates: tuple[int, ...] = tuple(axis[1] for axis in block)
        """This rank's place among those."""
        self.owned: tuple[slice, ...] = self.owned_by(world.rank)
        """This rank's cells, as an index into the whole grid."""

    def _by_axis(self, what: str, given: Any) -> list[Any]:
        values = [given] * len(self.cells) if isinstance(given, Integral) else list(given)
        if len(values) != len(self.cells):
            raise ValueError(f"{what} has {len(values)} entries, for {len(self.cells)} axes")
        return values

    def owned_by(self, rank: int) -> tuple[slice, ...]:
        """Any rank's cells."""
        with self._world._alone("owned_by"):
            return tuple(slice(first, end) for _, _, first, end in self._cut.block(rank))

    def owner(self, cell: Sequence[int]) -> int | None:
        """The rank that owns a cell, if that is in the grid."""
        with self._world._alone("owner"):
            return self._cut.owner(list(cell)) if min(cell) >= 0 else None

    def neighbour(self, steps: Sequence[int]) -> int | None:
        """The rank so many steps from this one along each axis, or `None` past a closed edge."""
        with self._world._alone("neighbour"):
            return self._cut.neighbour(self._world.rank, list(steps))

    def halo(
        self, width: int | Sequence[int] = 1, stencil: str = "box", dtype: Any = float
    ) -> Halo:
        """For fields with `width` ghosts on both sides of each axis. A "star" has no corners."""
        with self._world._together("halo"):
            widths = self._by_axis("width", width)
            has_corners = choice("stencil", stencil, ("box", "star")) == "box"
            plan = self._cut.halo(empty_of(dtype), widths, has_corners)
        inside = zip(widths, plan.shape(), strict=True)
        return Halo(self._world, plan, tuple(slice(edge, end - edge) for edge, end in inside))
