//! Reading a buffer that belongs to another rank of the node, without the owner copying it first.
//!
//! The owner *lends* the buffer: it makes a [`Loan`], which says where the buffer is, and sends that to the reader. The
//! reader turns the loan into an [`Access`], which is of one of three kinds:
//!
//! | access | when | how the bytes are read |
//! |---|---|---|
//! | in this process | the ranks are threads | in place |
//! | mapped | the buffer is in a [shared array](crate::arena) that the reader has mapped | in place |
//! | by the kernel | otherwise | by `process_vm_readv`, at about half the speed, and only where the site allows it |
//!
//! Collectives and messages both use this. Nothing is ever written to another rank's buffer.
//!
//! # Revoking a loan
//!
//! A lender that gives up, as after a timeout, gets its buffer back and may overwrite or free it. It first *revokes*
//! its loans, and one rule says what that does to a reader:
//!
//! - A reader in the lender's process is waited for, since it would otherwise touch freed memory.
//! - A reader in another process is not, since that process may be stopped. Its read is harmless: the kernel checks
//!   addresses, and an access keeps a shared array mapped. The reader looks for a revocation after it has read, and
//!   reports an error if it finds one.
//!
//! A [`Gate`](gate::Gate) does both, for one reader. A collective between processes needs only the second half, and the
//! lender then has all ranks for readers, so it leaves one mark for them all: the number of the step in which it gave up.

pub(crate) mod gate;
mod kernel;
mod liveness;

use std::ops::Range;
use std::ptr::with_exposed_provenance;
use std::sync::Arc;

use allcomm_reduce::{Stores, copy};
use allcomm_types::{Error, ErrorKind, Result};
use bytemuck::{Pod, Zeroable};

use crate::arena::{self, Arena, process_token};
use crate::segment::Segment;
use kernel::{KernelReader, ProcessHandle};
use liveness::Process;

/// Where a lent buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Loan {
    /// The id of the arena that holds the buffer, or [`NO_ARENA`].
    arena: u64,
    /// The buffer's offset in that arena, or else its address in the lender's process.
    position: u64,
}

const NO_ARENA: u64 = 0;

impl Loan {
    /// What a rank publishes when it lends nothing.
    pub const NONE: Self = Self { arena: NO_ARENA, position: 0 };

    /// The loan of the part of the buffer that starts `offset` bytes in.
    pub fn advanced_by(self, offset: usize) -> Self {
        Self { position: self.position.wrapping_add(offset as u64), ..self }
    }

    /// Whether the buffer lies in a shared array that its readers have mapped.
    pub fn is_mapped(self) -> bool {
        self.arena != NO_ARENA
    }
}

/// The way in which this rank reads a lent buffer.
#[derive(Debug)]
pub(crate) enum Access {
    InThisProcess {
        address: usize,
    },
    Mapped {
        address: usize,
        /// This keeps the address mapped.
        _arena: Arc<Arena>,
    },
    ByKernel {
        lender: usize,
        /// The address is one of the lender's process.
        address: usize,
    },
}

impl Access {
    /// The buffer's address in this process, if it has one. Such a buffer can be folded, or read with strides.
    #[inline]
    pub fn in_place(&self) -> Option<*const u8> {
        match *self {
            Self::InThisProcess { address } | Self::Mapped { address, .. } => {
                Some(with_exposed_provenance(address))
            }
            Self::ByKernel { .. } => None,
        }
    }
}

/// The kernel doesn't let this process read the lender's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Denied;

/// What the ranks of a node are to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PeerKind {
    Threads,
    Processes,
}

/// What a rank tells the others about its process. It lies in shared memory, and is written once, when the rank joins.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Identity {
    process: Process,
    handle: ProcessHandle,
    /// The process's name in the lists of those that have mapped an arena.
    token: u64,
}

/// Where in a segment the ranks' identities lie.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IdentityTable {
    /// The offset of rank 0's.
    pub first: usize,
    /// The distance from one rank's to the next.
    pub stride: usize,
}

/// One rank's means of lending buffers to the ranks of its node, and of reading theirs.
#[derive(Debug)]
pub(crate) struct PeerMemory {
    segment: Segment,
    table: IdentityTable,
    rank: usize,
    size: usize,
    peers: PeerKind,
    kernel: KernelReader,
}

impl PeerMemory {
    /// Writes this rank's identity to its place in the `table`.
    ///
    /// # Safety
    /// The table has an aligned place in `segment` for each of `size` ranks, which nothing else uses. No other method is
    /// called before all the ranks have joined.
    pub unsafe fn join(
        segment: &Segment,
        table: IdentityTable,
        rank: usize,
        size: usize,
        peers: PeerKind,
    ) -> Result<Self> {
        let kernel = KernelReader::new(size)?;
        let identity =
            Identity { process: Process::this(), handle: kernel.handle(), token: process_token() };
        let joined = Self { segment: segment.alias(), table, rank, size, peers, kernel };
        // SAFETY: the caller has set this place aside for this rank, and no rank reads it before all have joined.
        unsafe { joined.identity_at(rank).write(identity) };
        Ok(joined)
    }

    fn identity_at(&self, rank: usize) -> *mut Identity {
        assert!(rank < self.size);
        self.segment.as_ptr().wrapping_add(self.table.first + rank * self.table.stride).cast()
    }

    fn identity(&self, rank: usize) -> Identity {
        // SAFETY: `join` was promised the place, and that all ranks have joined by now, so it is no longer written.
        unsafe { self.identity_at(rank).read() }
    }

    /// Whether `rank` runs in this process.
    pub fn is_in_this_process(&self, rank: usize) -> bool {
        self.peers == PeerKind::Threads || rank == self.rank
    }

    /// Whether the process of `rank` is known to have ended. Asking costs a few system calls.
    pub fn has_died(&self, rank: usize) -> bool {
        !self.is_in_this_process(rank)
            && self.identity(self.rank).process.outlives(self.identity(rank).process)
    }

    /// Lends the buffer at `address` in the fastest way that suits all of the `readers`.
    pub fn lend(&self, address: *const u8, readers: Range<usize>) -> Loan {
        self.lend_in_place(address, readers).unwrap_or_else(|| loan_by_address(address))
    }

    /// Lends the buffer at `address` only if all of the `readers` can read it in place.
    pub fn lend_in_place(&self, address: *const u8, mut readers: Range<usize>) -> Option<Loan> {
        if self.peers == PeerKind::Threads {
            return Some(loan_by_address(address));
        }
        let arena = arena::containing(address)?;
        if !readers.all(|reader| arena.is_mapped_by(self.identity(reader).token)) {
            return None;
        }
        Some(Loan { arena: arena.id(), position: (address.addr() - arena.start().addr()) as u64 })
    }

    /// Finds the buffer that `lender` has lent to this rank.
    pub fn access(&self, lender: usize, loan: Loan) -> Result<Access> {
        let position = loan.position as usize;
        if loan.is_mapped() {
            // An arena is unmapped only once its lender has given up, and has then dropped the array.
            let arena = arena::with_id(loan.arena).ok_or_else(revoked)?;
            let address = arena.start().expose_provenance() + position;
            Ok(Access::Mapped { address, _arena: arena })
        } else if self.is_in_this_process(lender) {
            Ok(Access::InThisProcess { address: position })
        } else {
            Ok(Access::ByKernel { lender, address: position })
        }
    }

    /// Copies `len` bytes to `dst`, from `offset` bytes into a lent buffer.
    ///
    /// # Safety
    /// The buffer has those bytes, and `dst` has room for them. If the lender is another thread of this process, the
    /// caller is inside a [`Visit`](gate::Visit) that the lender would wait for.
    pub unsafe fn copy(
        &self,
        access: &Access,
        offset: usize,
        dst: *mut u8,
        len: usize,
        stores: Stores,
    ) -> Result<(), Denied> {
        match *access {
            Access::InThisProcess { address } | Access::Mapped { address, .. } => {
                let src = with_exposed_provenance(address.wrapping_add(offset));
                // SAFETY: the caller vouches for both lengths, and its visit or the access keeps the source mapped.
                unsafe { copy(src, dst, len, stores) };
                Ok(())
            }
            Access::ByKernel { lender, address } => {
                let handle = self.identity(lender).handle;
                let src = address.wrapping_add(offset);
                // SAFETY: the caller vouches for the room at `dst`.
                let copied = unsafe { self.kernel.read(lender, handle, src, dst, len) };
                copied.map_err(|_| Denied)
            }
        }
    }
}

fn loan_by_address(address: *const u8) -> Loan {
    Loan { arena: NO_ARENA, position: address.expose_provenance() as u64 }
}

/// The error of a reader that finds that a loan has been revoked.
pub(crate) fn revoked() -> Error {
    Error::new(ErrorKind::PeerLeft, "a rank gave up waiting, and took its array back")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arena::Share;

    /// Two ranks, which are really in this process whatever they take each other for.
    fn two_ranks(peers: PeerKind) -> [PeerMemory; 2] {
        let table = IdentityTable { first: 0, stride: size_of::<Identity>() };
        let segment = Segment::private(2 * table.stride).unwrap();
        // SAFETY: the segment holds only the table, and both ranks have joined when this returns.
        [0, 1].map(|rank| unsafe { PeerMemory::join(&segment, table, rank, 2, peers) }.unwrap())
    }

    /// Has rank 1 read the last two of four bytes that rank 0 lends.
    fn read_the_end(peers: PeerKind, src: *const u8) -> Access {
        let [lender, reader] = two_ranks(peers);
        let access = reader.access(0, lender.lend(src, 1..2)).unwrap();
        let mut dst = [0; 2];
        // SAFETY: the source has four bytes and outlives this call, and `dst` has two.
        match unsafe { reader.copy(&access, 2, dst.as_mut_ptr(), 2, Stores::Cached) } {
            Ok(()) => assert_eq!(dst, [3, 4]),
            Err(Denied) => assert!(access.in_place().is_none()),
        }
        access
    }

    /// A shared array that starts with 1, 2, 3 and 4, and is mapped by the process with that `token`.
    fn shared_array(token: u64) -> Share {
        let segment = Segment::create(Share::extent(&[4]).unwrap()).unwrap();
        let share = Share::new(segment, &[4], 0, vec![token]).unwrap();
        share.publish();
        // SAFETY: the share has four bytes, which nothing else uses.
        unsafe { share.as_ptr().cast::<[u8; 4]>().write([1, 2, 3, 4]) };
        share
    }

    #[test]
    fn a_buffer_is_read_in_the_fastest_way_that_the_reader_has() {
        let private = [1u8, 2, 3, 4];
        let mapped = shared_array(process_token());
        let of_other_processes = shared_array(!process_token());

        let access = read_the_end(PeerKind::Threads, private.as_ptr());
        assert!(matches!(access, Access::InThisProcess { .. }));
        let access = read_the_end(PeerKind::Processes, mapped.as_ptr());
        assert!(matches!(access, Access::Mapped { .. }));
        for src in [private.as_ptr(), of_other_processes.as_ptr()] {
            assert!(matches!(read_the_end(PeerKind::Processes, src), Access::ByKernel { .. }));
        }
    }

    #[test]
    fn the_loan_of_an_array_that_is_gone_counts_as_revoked() {
        let [lender, reader] = two_ranks(PeerKind::Processes);
        let array = shared_array(process_token());
        let loan = lender.lend(array.as_ptr(), 1..2);
        drop(array);
        assert_eq!(reader.access(0, loan).unwrap_err().kind(), ErrorKind::PeerLeft);
    }
}
