//! What to tell a program that needs `MPI_THREAD_MULTIPLE`, and doesn't have it.

use std::sync::OnceLock;

/// Why `init` has asked MPI for less, if that was its own choice.
pub(crate) static WHY_LOWERED: OnceLock<String> = OnceLock::new();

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
