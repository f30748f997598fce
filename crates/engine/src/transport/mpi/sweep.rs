//! Giving MPI back a communicator that has ended in an error.
//!
//! A collective that was cut short leaves *strays*: sends that no rank will receive. MPI reuses a freed communicator's
//! context, and would hand them to its successor. So each rank first sends every other a *fence*, and receives whatever
//! comes under any tag. Messages don't overtake each other, so once all fences are in, no stray is left.
//!
//! The strays of MPI's own collectives can't be received. A fence therefore says how many of those its rank has entered,
//! and if the counts differ the communicator is kept.

use std::mem::MaybeUninit;

use allcomm_types::Result;
use mpi::ffi;

use super::handle::Handle;
use super::request::{Direction, Order, Request};
use super::status::call;
use crate::transport::interface::{Pending, Sweep};

/// The highest tag that MPI promises, which nothing else has.
const FENCE: i32 = 32_767;

/// One rank's part in sweeping a communicator.
#[derive(Debug)]
pub(crate) struct MpiSweep {
    comm: Handle,
    /// The collectives that this rank has entered. The fences are sent from here.
    collectives: Box<u64>,
    /// The ranks whose fences have yet to come. It is `None` until this rank has sent its own.
    awaited: Option<usize>,
    are_counts_equal: bool,
    /// This rank's fences, and the transfers that it had abandoned.
    unfinished: Vec<Request>,
    arrivals: Vec<Arrival>,
}

/// A stray or a fence that is being received.
#[derive(Debug)]
struct Arrival {
    request: Request,
    bytes: Vec<u8>,
    is_fence: bool,
}

impl MpiSweep {
    /// Prepares a sweep, which makes no call into MPI until it is advanced.
    ///
    /// # Safety
    /// Nothing else uses `comm` again, and all its ranks sweep it. Before the first advance, every request on it has been dropped.
    pub unsafe fn new(comm: Handle, collectives: u64) -> Self {
        Self {
            comm,
            collectives: Box::new(collectives),
            awaited: None,
            are_counts_equal: true,
            unfinished: Vec::new(),
            arrivals: Vec::new(),
        }
    }

    /// Receives the strays that have come, and returns whether that is all of them.
    fn take_strays(&mut self) -> Result<bool> {
        let mut awaited = match self.awaited {
            Some(awaited) => awaited,
            None => self.send_fences()?,
        };
        while let Some(arrival) = self.receive_next()? {
            awaited -= usize::from(arrival.is_fence);
            self.arrivals.push(arrival);
        }
        self.awaited = Some(awaited);
        for index in (0..self.arrivals.len()).rev() {
            if self.arrivals[index].request.test()? {
                let Arrival { bytes, is_fence, .. } = self.arrivals.swap_remove(index);
                self.are_counts_equal &= !is_fence || bytes == self.collectives.to_ne_bytes();
            }
        }
        for index in (0..self.unfinished.len()).rev() {
            if self.unfinished[index].test()? {
                self.unfinished.swap_remove(index);
            }
        }
        Ok(awaited == 0 && self.arrivals.is_empty() && self.unfinished.is_empty())
    }

    /// Sends the fences, and returns their number. A rank sends itself one too, as it may have strays of its own.
    fn send_fences(&mut self) -> Result<usize> {
        // Receives are cancelled first, so that none takes a stray that a probe has found.
        self.unfinished = Request::take_abandoned(self.comm);
        let size = self.comm.size()?;
        let count = bytemuck::bytes_of(&*self.collectives);
        for to in 0..size as i32 {
            let direction = Direction::Send { to, src: count.as_ptr() };
            let fence = Order { comm: self.comm, direction, tag: FENCE, len: count.len() };
            // SAFETY: the count never changes, and the drop leaks it if a send is unfinished.
            self.unfinished.push(unsafe { Request::start(fence) }?);
        }
        Ok(size)
    }

    /// Starts to receive the oldest message, if one has come.
    fn receive_next(&self) -> Result<Option<Arrival>> {
        let mut has_come = 0;
        let mut status = MaybeUninit::uninit();
        let mut len = 0;
        // SAFETY: the communicator is live, the constants are never written, and a probe that succeeds fills the status.
        let status = unsafe {
            let any_rank = ffi::RSMPI_ANY_SOURCE;
            let any_tag = ffi::RSMPI_ANY_TAG;
            call!(PMPI_Iprobe(any_rank, any_tag, self.comm.0, &mut has_come, status.as_mut_ptr()))?;
            if has_come == 0 {
                return Ok(None);
            }
            call!(MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut len))?;
            status.assume_init()
        };
        let mut bytes = allcomm_types::zeroed_vec::<u8>(len as usize)?;
        let from = Some(status.MPI_SOURCE);
        let tag = status.MPI_TAG;
        let direction = Direction::Receive { from, dst: bytes.as_mut_ptr() };
        let order = Order { comm: self.comm, direction, tag, len: bytes.len() };
        // SAFETY: nothing else receives on the communicator, so the probed message matches, and it fits. The drop
        // leaks the bytes if the receive is unfinished.
        let request = unsafe { Request::start(order) }?;
        Ok(Some(Arrival { request, bytes, is_fence: tag == FENCE }))
    }
}

impl Sweep for MpiSweep {
    /// Returns whether the sweep is over, after which it is not advanced again. If MPI fails, the communicator is kept.
    fn advance(&mut self) -> bool {
        match self.take_strays() {
            Ok(false) => return false,
            Ok(true) => {}
            Err(_) => return true,
        }
        // SAFETY: `new` was promised that nothing else uses the communicator, and the last transfer on it has ended.
        unsafe {
            Request::free_kept(self.comm);
            if self.are_counts_equal {
                self.comm.free();
            }
        }
        true
    }
}

impl Drop for MpiSweep {
    /// Leaks the memory that MPI may still hold.
    fn drop(&mut self) {
        if !self.unfinished.is_empty() {
            Box::leak(std::mem::take(&mut self.collectives));
        }
        for arrival in self.arrivals.drain(..) {
            std::mem::forget(arrival);
        }
    }
}
