//! Facts about this process: its page size, and whether it is a forked child.
//!
//! A child has copies of its parent's handles, but none of its threads, and locks that those may have
//! held. So whatever reaches outside the process records its [`Origin`]. In a child its calls fail
//! before they take a lock, and its drop does nothing.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::error::{Error, Result};

/// How many forks lie between the first [`Origin`] and this process.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Relaxed);
        }
        static HOOKED: Once = Once::new();
        HOOKED.call_once(|| {
            // SAFETY: the handler only changes an atomic, which a child may do.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
        Self(GENERATION.load(Relaxed))
    }

    /// Whether it is an ancestor of this process, which then has the thing only through a fork.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }

    /// Fails if it [is inherited](Self::is_inherited).
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_inherited() { Err(forked()) } else { Ok(()) }
    }
}

#[cold]
fn forked() -> Error {
    Error::invalid(
        "this process is a forked child, and can't use what its parent started; make the call in the \
         parent, or start the child with spawn or exec",
    )
}

/// The bytes in a page of memory: 4 KiB on x86-64, and up to 64 KiB on Arm and POWER.
pub fn page_size() -> usize {
    // SAFETY: it only reads one of the system's figures.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The bytes of memory that this node has.
pub fn node_memory() -> usize {
    // SAFETY: it only reads one of the system's figures.
    page_size().saturating_mul(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as usize)
}
