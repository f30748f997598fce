//! The program's own traffic between ranks, which shares nothing with the library that it checks and
//! times: plain MPI between processes, and a `meeting` between threads.
//!
//! MPI's return codes are not read, because an error on `MPI_COMM_WORLD` ends the job.

use std::ffi::c_int;
use std::{mem, process};

use allcomm::{Error, ErrorKind, Result};
use bytemuck::Pod;
use mpi::ffi::{self, RSMPI_COMM_WORLD as WORLD, RSMPI_UINT8_T as BYTE};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};

use crate::meeting::Meeting;
use crate::output;

/// One rank's line to the others. All ranks call its methods together, unless one says otherwise.
pub struct Job<'a> {
    pub rank: usize,
    pub ranks: usize,
    /// Without one, MPI is running.
    meeting: Option<&'a Meeting>,
}

impl<'a> Job<'a> {
    /// The launcher's processes, if `allcomm::init` has started MPI. That then runs until the exit.
    pub fn of_processes() -> Option<Self> {
        let mut is_running = 0;
        // SAFETY: MPI allows this call at any time, and can write the flag.
        unsafe { ffi::MPI_Initialized(&mut is_running) };
        let world = (is_running != 0).then(SimpleCommunicator::world)?;
        Some(Self { rank: world.rank() as usize, ranks: world.size() as usize, meeting: None })
    }

    pub fn of_threads(rank: usize, ranks: usize, meeting: &'a Meeting) -> Self {
        Self { rank, ranks, meeting: Some(meeting) }
    }

    /// Where the ranks meet, if they are threads. Not collective.
    pub fn meeting(&self) -> Option<&'a Meeting> {
        self.meeting
    }

    pub fn barrier(&self) {
        match self.meeting {
            Some(meeting) => drop(meeting.all_gather(self.rank, self.ranks, ())),
            None => SimpleCommunicator::world().barrier(),
        }
    }

    /// Replaces each value with the largest that any rank has there.
    pub fn maximize(&self, values: &mut [f64]) {
        let mine = values.to_vec();
        if let Some(meeting) = self.meeting {
            for theirs in meeting.all_gather(self.rank, self.ranks, mine) {
                values
                    .iter_mut()
                    .zip(&*theirs)
                    .for_each(|(ours, &theirs)| *ours = ours.max(theirs));
            }
            return;
        }
        let src = mine.as_ptr().cast();
        let dst = values.as_mut_ptr().cast();
        let count = mine.len() as c_int;
        // SAFETY: both buffers hold `count` elements.
        unsafe { ffi::MPI_Allreduce(src, dst, count, ffi::RSMPI_DOUBLE, ffi::RSMPI_MAX, WORLD) };
    }

    /// Every rank's `value`, in rank order.
    pub fn all_gather<T: Pod + Send + Sync>(&self, value: T) -> Vec<T> {
        if let Some(meeting) = self.meeting {
            return meeting
                .all_gather(self.rank, self.ranks, value)
                .iter()
                .map(|it| **it)
                .collect();
        }
        let mut all = vec![value; self.ranks];
        let bytes = size_of::<T>() as c_int;
        let src = (&raw const value).cast();
        let dst = all.as_mut_ptr().cast();
        // SAFETY: `all` has room for each rank's bytes, and any bits are a valid `T`.
        unsafe { ffi::MPI_Allgather(src, bytes, BYTE, dst, bytes, BYTE, WORLD) };
        all
    }

    /// The `value` of every rank on this node.
    pub fn all_gather_in_node<T: Pod + Send + Sync>(&self, value: T) -> Vec<T> {
        if self.meeting.is_some() {
            return self.all_gather(value);
        }
        let src = (&raw const value).cast();
        let bytes = size_of::<T>() as c_int;
        let mut ranks = 0;
        // SAFETY: zero bits are a valid handle to overwrite, `all` has room for each rank's bytes,
        // and any bits are a valid `T`.
        unsafe {
            let mut node = mem::zeroed();
            let shared = ffi::RSMPI_COMM_TYPE_SHARED;
            ffi::MPI_Comm_split_type(WORLD, shared, 0, ffi::RSMPI_INFO_NULL, &mut node);
            ffi::MPI_Comm_size(node, &mut ranks);
            let mut all = vec![value; ranks as usize];
            ffi::MPI_Allgather(src, bytes, BYTE, all.as_mut_ptr().cast(), bytes, BYTE, node);
            ffi::MPI_Comm_free(&mut node);
            all
        }
    }

    /// The first rank on which `claim` is false.
    pub fn first_to_deny(&self, claim: bool) -> Option<usize> {
        self.all_gather(u8::from(claim)).iter().position(|&holds| holds == 0)
    }

    /// All ranks pass as many `values`.
    pub fn broadcast<T: Pod + Send + Sync>(&self, values: &mut [T], root: usize) {
        if let Some(meeting) = self.meeting {
            let mine = if self.rank == root { values.to_vec() } else { Vec::new() };
            return values.copy_from_slice(&meeting.all_gather(self.rank, self.ranks, mine)[root]);
        }
        let bytes = size_of_val(values) as c_int;
        // SAFETY: the buffer holds that many bytes, and any bits are a valid `T`.
        unsafe { ffi::MPI_Bcast(values.as_mut_ptr().cast(), bytes, BYTE, root as c_int, WORLD) };
    }

    /// Fails on every rank if `local` failed on any, with the words of the first that did.
    pub fn together<T>(&self, local: Result<T>) -> Result<T> {
        let describe = |error| format!("rank {}: {error}", self.rank).into_bytes();
        let mut text = local.as_ref().err().map(describe).unwrap_or_default();
        let lens = self.all_gather(text.len());
        let Some(first) = lens.iter().position(|&len| len > 0) else { return local };
        text.resize(lens[first], 0);
        self.broadcast(&mut text, first);
        Err(Error::new(ErrorKind::PeerFailed, String::from_utf8_lossy(&text)))
    }

    /// Not collective.
    pub fn send_signal(&self, to: usize) {
        match self.meeting {
            Some(meeting) => meeting.send_signal(self.rank, to),
            None => SimpleCommunicator::world().process_at_rank(to as i32).send(&0u8),
        }
    }

    /// The sender of a signal that has arrived, if one has. Not collective.
    pub fn waiting_signal(&self) -> Option<usize> {
        if let Some(meeting) = self.meeting {
            return meeting.waiting_signal(self.rank);
        }
        let status = SimpleCommunicator::world().any_process().immediate_probe()?;
        Some(status.source_rank() as usize)
    }

    /// Not collective.
    pub fn receive_signal(&self) {
        match self.meeting {
            Some(meeting) => meeting.receive_signal(self.rank),
            None => _ = SimpleCommunicator::world().any_process().receive::<u8>(),
        }
    }

    /// Ends the whole job, for a failure that may have left other ranks inside a call. Not
    /// collective.
    pub fn abort(&self, error: &Error) -> ! {
        output::complain(format_args!("rank {}: {error}", self.rank));
        if self.meeting.is_some() {
            // SAFETY: it has no preconditions. Exit handlers would free what other threads still use.
            unsafe { libc::_exit(1) };
        }
        // SAFETY: with no meeting, MPI is running.
        unsafe { ffi::MPI_Abort(WORLD, 1) };
        process::abort()
    }
}
