//! A call's device buffers, brought to the host for as long as it lasts.

use std::ffi::c_void;

use allcomm_types::Result;
use mpi::ffi::{self, MPI_Status};

use crate::blocks::Uses;
use crate::call::{Call, Form, Kind};
use crate::mirror::Mirror;

/// What MPI gets in place of the program's arguments.
#[derive(Clone, Copy, Default)]
pub struct Swaps {
    pub src: Option<*mut c_void>,
    pub dst: Option<*mut c_void>,
    pub status: Option<*mut MPI_Status>,
}

/// Its `unsafe` methods need the program to have lent MPI the buffers, and MPI not to be using the mirrors.
pub struct Staged {
    src: Option<Mirror>,
    dst: Option<Mirror>,
    pub keeps_dst: bool,
    writes_dst: bool,
    left_alone: u64,
    /// A status says how much of the destination has been written.
    pub is_receive: bool,
}

impl Staged {
    /// `None` if there is nothing to stage.
    ///
    /// # Safety
    /// The arguments are as valid as MPI needs them to be.
    pub unsafe fn new(call: &Call) -> Result<Option<Self>> {
        if call.lacks_comm() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        unsafe {
            let Uses { src, dst, keeps_dst, writes_dst, left_alone } = Uses::of(call);
            // MPICH's `MPI_Isendrecv` leaves its status empty.
            let lacks_status = call.kind == Kind::Exchange && call.form != Form::Blocking;
            let src = Mirror::new(src)?;
            let dst = Mirror::new(dst)?;
            let keeps_dst = keeps_dst || lacks_status;
            let is_receive = !keeps_dst && matches!(call.kind, Kind::Receive | Kind::Exchange);
            Ok((src.is_some() || dst.is_some()).then_some(Self {
                src,
                dst,
                keeps_dst,
                writes_dst,
                left_alone,
                is_receive,
            }))
        }
    }

    pub fn swaps(&self, call: &Call) -> Swaps {
        let src = self.src.as_ref().map(|mirror| mirror.translate(call.src.address));
        Swaps {
            src,
            dst: self.dst.as_ref().map(|mirror| mirror.translate(call.dst.address)),
            status: None,
        }
    }

    /// Downloads what the call reads.
    pub unsafe fn prepare(&self) -> Result<()> {
        let sides = [(&self.src, true), (&self.dst, self.keeps_dst)];
        sides.into_iter().try_for_each(|(mirror, needed)| {
            // SAFETY: the caller's promise.
            mirror.iter().try_for_each(|it| unsafe { it.prepare(needed) })
        })
    }

    /// Uploads the first `filled(i)` bytes of each block `i` of the destination.
    pub unsafe fn upload(&self, filled: impl Fn(usize) -> usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.dst.iter().filter(|_| self.writes_dst).try_for_each(|it| unsafe { it.upload(&filled) })
    }

    /// Uploads what MPI has written, in an operation that ended with `status`. That is looked at only for a receive.
    pub unsafe fn finish(&self, status: *const MPI_Status) -> Result<()> {
        let mut is_cancelled = 0;
        let mut bytes = -1;
        // SAFETY: the caller's promise. Fortran aligns a status only as an integer.
        unsafe {
            if self.is_receive {
                let status = status.read_unaligned();
                ffi::PMPI_Test_cancelled(&status, &mut is_cancelled);
                ffi::PMPI_Get_elements_x(&status, ffi::RSMPI_UINT8_T, &mut bytes);
            }
            let is_left_alone = |block| block < 64 && self.left_alone >> block & 1 == 1;
            self.upload(
                |block| if is_cancelled != 0 || is_left_alone(block) { 0 } else { bytes as usize },
            )
        }
    }
}
