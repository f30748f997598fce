"""A communicator's non-blocking collectives."""

from collections.abc import Sequence

from . import _native
from ._arrays import Array
from ._base import Base
from ._collectives import Counts, listed
from ._native import Collective
from ._requests import Request


class StartedCollectives(Base):
    """Each `start_` call takes the arguments of its blocking form, and returns a `Request`.

    Started collectives run in order. A long one runs in its wait, or else on a thread.
    """

    def _start(
        self,
        collective: Collective,
        array: Array,
        out: Array = None,
        op: str | None = None,
        root: int | None = None,
    ) -> Request:
        """Starts what `_run` makes."""
        try:
            return Request(_native.start(self._handle, collective, array, out, op, root))
        except Exception as mistake:
            if _native.take_has_entered():
                raise
            self._refuse(collective, mistake)

    def start_barrier(self) -> Request:
        """Starts a barrier."""
        return Request(_native.start_barrier(self._handle))

    def start_all_reduce(self, array: Array, op: str = "sum", *, out: Array = None) -> Request:
        """Starts an all-reduce, in place or into `out`."""
        return self._start(Collective.ALL_REDUCE, array, out, op)

    def start_all_reduce_many(self, arrays: Sequence[Array], op: str = "sum") -> Request:
        """Starts an all-reduce of each array, in place."""
        with self._together(Collective.ALL_REDUCE_MANY):
            return Request(_native.start_all_reduce_many(self._handle, list(arrays), op))

    def start_reduce(
        self, array: Array, op: str = "sum", root: int = 0, *, out: Array = None
    ) -> Request:
        """Starts a reduction to the root, in place or into its `out`."""
        if self.rank != root:
            out = None
        return self._start(Collective.REDUCE, array, out, op, root)

    def start_broadcast(self, array: Array, root: int = 0) -> Request:
        """Starts a broadcast."""
        return self._start(Collective.BROADCAST, array, root=root)

    def start_all_gather(self, array: Array, out: Array) -> Request:
        """Starts an all-gather."""
        return self._start(Collective.ALL_GATHER, array, out)

    def start_gather(self, array: Array, out: Array = None, root: int = 0) -> Request:
        """Starts a gather. Only the root needs an `out`."""
        if self.rank != root:
            out = None
        return self._start(Collective.GATHER, array, out, root=root)

    def start_scatter(self, array: Array | None, out: Array, root: int = 0) -> Request:
        """Starts a scatter. Only the root needs an `array`."""
        if self.rank != root:
            array = None
        return self._start(Collective.SCATTER, array, out, root=root)

    def start_reduce_scatter(self, array: Array, out: Array, op: str = "sum") -> Request:
        """Starts a reduce-scatter."""
        return self._start(Collective.REDUCE_SCATTER, array, out, op)

    def start_all_to_all(self, array: Array, out: Array) -> Request:
        """Starts an all-to-all."""
        return self._start(Collective.ALL_TO_ALL, array, out)

    def start_scan(self, array: Array, out: Array = None, op: str = "sum") -> Request:
        """Starts a scan, in place or into `out`."""
        return self._start(Collective.SCAN, array, out, op)

    def start_exclusive_scan(self, array: Array, out: Array = None, op: str = "sum") -> Request:
        """Starts an exclusive scan, in place or into `out`."""
        return self._start(Collective.EXCLUSIVE_SCAN, array, out, op)

    def _start_varying(
        self,
        collective: Collective,
        array: Array,
        out: Array,
        *,
        sent: Counts | None = None,
        received: Counts | None = None,
        op: str | None = None,
        root: int | None = None,
    ) -> Request:
        """Starts what `_run_varying` makes. It copies the counts, so they may change at once."""
        with self._together(collective):
            counts = _native.Counts(listed(sent), listed(received))
            operation = _native.start_varying(
                self._handle, collective, array, out, counts, op, root
            )
        return Request(operation)

    def start_reduce_scatter_varying(
        self, array: Array, out: Array, counts: Counts, op: str = "sum"
    ) -> Request:
        """Starts a reduce-scatter in which rank `r` gets `counts[r]` elements."""
        return self._start_varying(
            Collective.REDUCE_SCATTER_VARYING, array, out, sent=counts, op=op
        )

    def start_all_gather_varying(self, array: Array, out: Array, counts: Counts) -> Request:
        """Starts an all-gather in which rank `r` has `counts[r]` elements."""
        return self._start_varying(Collective.ALL_GATHER_VARYING, array, out, received=counts)

    def start_gather_varying(
        self, array: Array, out: Array = None, counts: Counts | None = None, root: int = 0
    ) -> Request:
        """Starts a gather in which rank `r` has `counts[r]` elements. Only the root needs those."""
        if self.rank != root:
            out = counts = None
        return self._start_varying(
            Collective.GATHER_VARYING, array, out, received=counts, root=root
        )

    def start_scatter_varying(
        self, array: Array | None, out: Array, counts: Counts | None = None, root: int = 0
    ) -> Request:
        """Starts a scatter that gives rank `r` `counts[r]` elements. Only the root needs those."""
        if self.rank != root:
            array = counts = None
        return self._start_varying(Collective.SCATTER_VARYING, array, out, sent=counts, root=root)

    def start_all_to_all_varying(
        self, array: Array, out: Array, send_counts: Counts, receive_counts: Counts
    ) -> Request:
        """Starts an all-to-all with so many elements to and from each rank."""
        return self._start_varying(
            Collective.ALL_TO_ALL_VARYING, array, out, sent=send_counts, received=receive_counts
        )
