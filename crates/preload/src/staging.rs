//! Brings a call's device buffers to the host, for as long as the call lasts.

use std::ffi::c_void;

use allcomm_types::Result;
use mpi::ffi::{self, MPI_Status};

use crate::call::{Call, Form, Kind};
use crate::mirror::{ALL_BYTES, Mirror};
use crate::uses::{BlockSet, Uses};

/// What MPI gets in place of the program's arguments.
#[derive(Clone, Copy, Default)]
pub struct Swaps {
    pub src: Option<*mut c_void>,
    pub dst: Option<*mut c_void>,
    pub status: Option<*mut MPI_Status>,
}

/// The mirrors of a call's buffers, and what the call does with them.
pub struct Staged {
    src: Option<Mirror>,
    dst: Option<Mirror>,
    /// The call reads the destination, or may leave parts of it as they are.
    keeps_dst: bool,
    writes_dst: bool,
    /// The blocks of the destination that are never written.
    left_alone: BlockSet,
    /// A status says how much of the destination has been written.
    is_receive: bool,
}

impl Staged {
    /// Makes empty mirrors. Returns `None` if there is nothing to stage.
    ///
    /// # Safety
    /// The call's arguments are [valid](Call).
    pub unsafe fn new(call: &Call) -> Result<Option<Self>> {
        if call.lacks_comm() {
            return Ok(None);
        }
        // SAFETY: the caller's arguments are valid, and the communicator is not null.
        let uses = unsafe { Uses::of(call) };
        // SAFETY: the caller's buffer is valid for the blocks that the call uses.
        let src = unsafe { Mirror::new(uses.src) }?;
        // SAFETY: the caller's buffer is valid for the blocks that the call uses.
        let dst = unsafe { Mirror::new(uses.dst) }?;
        if src.is_none() && dst.is_none() {
            return Ok(None);
        }
        // MPICH's `MPI_Isendrecv` leaves its status empty.
        let lacks_status = call.kind == Kind::SendReceive && call.form != Form::Blocking;
        let keeps_dst = uses.keeps_dst || lacks_status;
        Ok(Some(Self {
            src,
            dst,
            keeps_dst,
            writes_dst: uses.writes_dst,
            left_alone: uses.left_alone,
            is_receive: !keeps_dst && matches!(call.kind, Kind::Receive | Kind::SendReceive),
        }))
    }

    /// Has the destination downloaded too, since the call may leave an unknown part of it as it is.
    pub fn keep_destination(&mut self) {
        self.keeps_dst = true;
    }

    /// Returns the addresses of the mirrors that stand for the buffers of `call`.
    pub fn swaps(&self, call: &Call) -> Swaps {
        Swaps {
            src: self.src.as_ref().map(|mirror| mirror.translate(call.src.address)),
            dst: self.dst.as_ref().map(|mirror| mirror.translate(call.dst.address)),
            status: None,
        }
    }

    /// Waits for the program's kernels, and downloads what the call reads.
    ///
    /// # Safety
    /// The program has lent MPI the buffers, and MPI is not using the mirrors.
    pub unsafe fn prepare(&self) -> Result<()> {
        if let Some(src) = &self.src {
            // SAFETY: the caller vouches that the buffer is lent, and that the mirror is idle.
            unsafe { src.download() }?;
        }
        match &self.dst {
            // SAFETY: the caller vouches that the buffer is lent, and that the mirror is idle.
            Some(dst) if self.keeps_dst => unsafe { dst.download() },
            Some(dst) => dst.await_kernels(),
            None => Ok(()),
        }
    }

    /// Uploads the first `filled(i)` bytes of each block `i` of the destination.
    ///
    /// # Safety
    /// The program has lent MPI the buffers, and MPI has done with the mirrors.
    pub unsafe fn upload(&self, filled: impl Fn(usize) -> usize) -> Result<()> {
        match &self.dst {
            // SAFETY: the caller's buffer is lent for a call that writes it, and the mirror is idle.
            Some(dst) if self.writes_dst => unsafe { dst.upload(filled) },
            _ => Ok(()),
        }
    }

    /// Uploads what MPI has written, in an operation that ended with `status`.
    ///
    /// # Safety
    /// The program has lent MPI the buffers, and MPI has done with the mirrors. If the operation is a
    /// receive, MPI has written `status`.
    pub unsafe fn finish(&self, status: *const MPI_Status) -> Result<()> {
        // SAFETY: the caller vouches for the status of a receive.
        let bytes = if self.is_receive { unsafe { received_bytes(status) } } else { ALL_BYTES };
        let filled = |block| if self.left_alone.contains(block) { 0 } else { bytes };
        // SAFETY: the caller vouches that the buffers are lent, and that the mirrors are idle.
        unsafe { self.upload(filled) }
    }
}

/// Returns how many bytes a receive has written.
///
/// # Safety
/// MPI has written `status`, at the end of the receive.
unsafe fn received_bytes(status: *const MPI_Status) -> usize {
    let mut is_cancelled = 0;
    let mut bytes = -1;
    // SAFETY: the caller's status is written, though Fortran aligns one only as an integer. Both outputs
    // can be written, and the constant is never written.
    unsafe {
        let status = status.read_unaligned();
        ffi::PMPI_Test_cancelled(&status, &mut is_cancelled);
        ffi::PMPI_Get_elements_x(&status, ffi::RSMPI_UINT8_T, &mut bytes);
    }
    if is_cancelled != 0 { 0 } else { usize::try_from(bytes).unwrap_or(ALL_BYTES) }
}
