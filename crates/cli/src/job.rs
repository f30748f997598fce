//! The program's own communication between ranks.
//!
//! It shares no code with the library that the program checks and times. Processes use plain MPI,
//! and threads use a [`Meeting`]. MPI's return codes are not read, because an error on
//! `MPI_COMM_WORLD` ends the job.

use std::ffi::c_int;
use std::{mem, process};

use allcomm::{Error, ErrorKind, Result};
use bytemuck::Pod;
use mpi::ffi::{self, RSMPI_COMM_WORLD as WORLD, RSMPI_UINT8_T as BYTE};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};

use crate::meeting::Meeting;
use crate::output;

/// One rank's handle on the job. Its methods are collective, unless they say otherwise.
pub struct Job<'a> {
    pub rank: usize,
    pub ranks: usize,
    /// Ranks that are threads meet here. If this is `None`, they are processes and MPI is running.
    meeting: Option<&'a Meeting>,
}

impl<'a> Job<'a> {
    /// Returns the job of the launcher's processes, if `allcomm::init` has started MPI. MPI then
    /// runs until the process exits.
    pub fn of_processes() -> Option<Self> {
        let mut is_running = 0;
        // SAFETY: MPI allows this call at any time, and can write the flag.
        unsafe { ffi::MPI_Initialized(&mut is_running) };
        if is_running == 0 {
            return None;
        }
        let world = SimpleCommunicator::world();
        Some(Self { rank: world.rank() as usize, ranks: world.size() as usize, meeting: None })
    }

    pub fn of_threads(rank: usize, ranks: usize, meeting: &'a Meeting) -> Self {
        Self { rank, ranks, meeting: Some(meeting) }
    }

    /// Returns where the ranks meet, if they are threads. It is not collective.
    pub fn meeting(&self) -> Option<&'a Meeting> {
        self.meeting
    }

    /// Tells whether the ranks are MPI's processes, rather than threads. It is not collective.
    pub fn has_mpi(&self) -> bool {
        self.meeting.is_none()
    }

    pub fn barrier(&self) {
        match self.meeting {
            Some(meeting) => drop(meeting.all_gather(self.rank, self.ranks, ())),
            None => SimpleCommunicator::world().barrier(),
        }
    }

    /// Replaces each value with the largest that any rank has at that index.
    pub fn maximize(&self, values: &mut [f64]) {
        let mine = values.to_vec();
        if let Some(meeting) = self.meeting {
            for theirs in meeting.all_gather(self.rank, self.ranks, mine) {
                for (largest, &value) in values.iter_mut().zip(theirs.iter()) {
                    *largest = largest.max(value);
                }
            }
            return;
        }
        let src = mine.as_ptr().cast();
        let dst = values.as_mut_ptr().cast();
        let count = mine.len() as c_int;
        // SAFETY: with no meeting MPI is running, and both buffers hold `count` elements.
        unsafe { ffi::MPI_Allreduce(src, dst, count, ffi::RSMPI_DOUBLE, ffi::RSMPI_MAX, WORLD) };
    }

    /// Returns every rank's `value`, in rank order.
    pub fn all_gather<T: Pod + Send + Sync>(&self, value: T) -> Vec<T> {
        match self.meeting {
            Some(meeting) => {
                let values = meeting.all_gather(self.rank, self.ranks, value);
                values.into_iter().map(|value| *value).collect()
            }
            // SAFETY: with no meeting MPI is running, so its world is live.
            None => unsafe { all_gather_in(WORLD, value) },
        }
    }

    /// Returns the `value` of every rank on this node.
    pub fn all_gather_in_node<T: Pod + Send + Sync>(&self, value: T) -> Vec<T> {
        if !self.has_mpi() {
            return self.all_gather(value);
        }
        // SAFETY: MPI is running, and the node's communicator is live until it is freed here.
        unsafe {
            let mut node = split_by_node();
            let values = all_gather_in(node, value);
            ffi::MPI_Comm_free(&mut node);
            values
        }
    }

    /// Returns the first rank on which `claim` is false.
    pub fn first_to_deny(&self, claim: bool) -> Option<usize> {
        self.all_gather(u8::from(claim)).iter().position(|&holds| holds == 0)
    }

    /// Copies the root's `values` to the other ranks, which must pass as many.
    pub fn broadcast<T: Pod + Send + Sync>(&self, values: &mut [T], root: usize) {
        if let Some(meeting) = self.meeting {
            let mine = if self.rank == root { values.to_vec() } else { Vec::new() };
            let by_rank = meeting.all_gather(self.rank, self.ranks, mine);
            values.copy_from_slice(&by_rank[root]);
            return;
        }
        let bytes = size_of_val(values) as c_int;
        // SAFETY: with no meeting MPI is running. The buffer holds that many bytes, and any bits
        // are a valid `T`.
        unsafe { ffi::MPI_Bcast(values.as_mut_ptr().cast(), bytes, BYTE, root as c_int, WORLD) };
    }

    /// Fails on every rank if `local` failed on any, with the message of the first such rank.
    pub fn together<T>(&self, local: Result<T>) -> Result<T> {
        let mut message = match &local {
            Ok(_) => Vec::new(),
            Err(error) => format!("rank {}: {error}", self.rank).into_bytes(),
        };
        let lengths = self.all_gather(message.len());
        let Some(first_failed) = lengths.iter().position(|&len| len > 0) else {
            return local;
        };
        message.resize(lengths[first_failed], 0);
        self.broadcast(&mut message, first_failed);
        Err(Error::new(ErrorKind::PeerFailed, String::from_utf8_lossy(&message)))
    }

    /// Sends a *signal*, which is a message with no content. It is not collective.
    pub fn send_signal(&self, to: usize) {
        match self.meeting {
            Some(meeting) => meeting.send_signal(self.rank, to),
            None => SimpleCommunicator::world().process_at_rank(to as i32).send(&0u8),
        }
    }

    /// Returns the sender of a signal that has arrived, if one has. It is not collective.
    pub fn probe_signal(&self) -> Option<usize> {
        if let Some(meeting) = self.meeting {
            return meeting.probe_signal(self.rank);
        }
        let status = SimpleCommunicator::world().any_process().immediate_probe()?;
        Some(status.source_rank() as usize)
    }

    /// Waits for a signal from any rank. It is not collective.
    pub fn receive_signal(&self) {
        if let Some(meeting) = self.meeting {
            meeting.receive_signal(self.rank);
        } else {
            SimpleCommunicator::world().any_process().receive::<u8>();
        }
    }

    /// Ends the whole job, for a failure that may have left other ranks inside a call. It is not
    /// collective.
    pub fn abort(&self, error: &Error) -> ! {
        output::complain(format_args!("rank {}: {error}", self.rank));
        if !self.has_mpi() {
            // SAFETY: `_exit` has no preconditions. The exit handlers that it skips would free
            // what other threads still use.
            unsafe { libc::_exit(1) };
        }
        // SAFETY: with no meeting, MPI is running.
        unsafe { ffi::MPI_Abort(WORLD, 1) };
        process::abort()
    }
}

/// Returns a communicator of this node's ranks, which the caller frees. It is collective.
///
/// # Safety
/// MPI must be running.
pub unsafe fn split_by_node() -> ffi::MPI_Comm {
    // SAFETY: the caller vouches that MPI runs, and zero bits are a valid handle to overwrite.
    unsafe {
        let mut node = mem::zeroed();
        let shared_memory = ffi::RSMPI_COMM_TYPE_SHARED;
        ffi::MPI_Comm_split_type(WORLD, shared_memory, 0, ffi::RSMPI_INFO_NULL, &mut node);
        node
    }
}

/// Returns the `value` of every rank of `comm`, in rank order.
///
/// # Safety
/// `comm` must be a live communicator.
unsafe fn all_gather_in<T: Pod>(comm: ffi::MPI_Comm, value: T) -> Vec<T> {
    let mut ranks = 0;
    // SAFETY: the caller vouches for `comm`, and `ranks` can be written.
    unsafe { ffi::MPI_Comm_size(comm, &mut ranks) };
    let mut values = vec![value; ranks as usize];
    let bytes = size_of::<T>() as c_int;
    let src = (&raw const value).cast();
    let dst = values.as_mut_ptr().cast();
    // SAFETY: `comm` is live, `values` has room for each rank's bytes, and any bits are a valid `T`.
    unsafe { ffi::MPI_Allgather(src, bytes, BYTE, dst, bytes, BYTE, comm) };
    values
}
