//! Doing without `MPI_THREAD_MULTIPLE`, and what to tell a program that can't.

use std::cell::Cell;
use std::sync::OnceLock;

/// Why `init` has asked MPI for less, if that was its own choice.
pub(crate) static WHY_LOWERED: OnceLock<String> = OnceLock::new();

thread_local!(static IS_FUNNELING: Cell<bool> = const { Cell::new(false) });

/// Runs `body`, whose transfers any thread may start and test. A transport that allows only one thread then *funnels* them
/// to that one, and they move only while it [serves](super::interface::Transport::serve_funnel) them.
#[inline]
pub(crate) fn funneling<T>(body: impl FnOnce() -> T) -> T {
    let was_funneling = IS_FUNNELING.replace(true);
    let value = body();
    IS_FUNNELING.set(was_funneling);
    value
}

/// Whether this thread is inside [`funneling`].
#[inline]
pub(crate) fn is_funneling() -> bool {
    IS_FUNNELING.get()
}

/// The end of an error that has said that MPI was started without `MPI_THREAD_MULTIPLE`.
pub(crate) fn advice() -> String {
    match WHY_LOWERED.get() {
        Some(why) => format!(
            "allcomm::init asked for less, because {why}; use a UCX that was built with --enable-mt, \
             or do without UCX: set ALLCOMM_THREAD_LEVEL=multiple, and allow Open MPI another pml"
        ),
        None => "start it with that level, or leave that to allcomm::init with \
                 ALLCOMM_THREAD_LEVEL unset"
            .into(),
    }
}
