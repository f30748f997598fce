//! The benchmark's own use of MPI, which shares nothing with the library that it times.
//!
//! Return codes are not read, because an error on `MPI_COMM_WORLD` ends the job.

use std::ffi::c_int;
use std::mem;

use allcomm::{Communicator, Error, ErrorKind, Result};
use bytemuck::Pod;
use mpi::ffi::{self, RSMPI_COMM_WORLD as WORLD, RSMPI_UINT8_T as BYTE};

use super::place::Place;
use crate::output;

/// Proof that MPI is running. All ranks call its methods together, unless one says otherwise.
pub struct Job {
    place: Place,
}

impl Job {
    /// `world` shows that `allcomm::init` has started MPI, which then runs until the process exits.
    pub fn new(_world: &Communicator) -> Self {
        let (mut rank, mut ranks) = (0, 0);
        // SAFETY: MPI is running, and can write both outputs.
        unsafe {
            ffi::MPI_Comm_rank(WORLD, &mut rank);
            ffi::MPI_Comm_size(WORLD, &mut ranks);
        }
        Self { place: Place { rank: rank as usize, ranks: ranks as usize } }
    }

    /// Not collective.
    pub fn place(&self) -> Place {
        self.place
    }

    /// Replaces each value with the largest that any rank has there.
    pub fn maximize(&self, values: &mut [f64]) {
        let mine = values.to_vec();
        let (src, dst) = (mine.as_ptr().cast(), values.as_mut_ptr().cast());
        let count = mine.len() as c_int;
        // SAFETY: both buffers hold `count` elements.
        unsafe { ffi::MPI_Allreduce(src, dst, count, ffi::RSMPI_DOUBLE, ffi::RSMPI_MAX, WORLD) };
    }

    /// Every rank's `value`, in rank order.
    pub fn all_gather<T: Pod>(&self, value: T) -> Vec<T> {
        let (mut all, bytes) = (vec![value; self.place.ranks], size_of::<T>() as c_int);
        let (src, dst) = ((&raw const value).cast(), all.as_mut_ptr().cast());
        // SAFETY: `all` has room for each rank's bytes, and any bits are a valid `T`.
        unsafe { ffi::MPI_Allgather(src, bytes, BYTE, dst, bytes, BYTE, WORLD) };
        all
    }

    /// The `value` of every rank on this node.
    pub fn all_gather_in_node<T: Pod>(&self, value: T) -> Vec<T> {
        let (src, bytes, mut ranks) = ((&raw const value).cast(), size_of::<T>() as c_int, 0);
        // SAFETY: zero bits are a valid handle to overwrite, `all` has room for each rank's bytes,
        // and any bits are a valid `T`.
        unsafe {
            let (mut node, shared) = (mem::zeroed(), ffi::RSMPI_COMM_TYPE_SHARED);
            ffi::MPI_Comm_split_type(WORLD, shared, 0, ffi::RSMPI_INFO_NULL, &mut node);
            ffi::MPI_Comm_size(node, &mut ranks);
            let mut all = vec![value; ranks as usize];
            ffi::MPI_Allgather(src, bytes, BYTE, all.as_mut_ptr().cast(), bytes, BYTE, node);
            ffi::MPI_Comm_free(&mut node);
            all
        }
    }

    pub fn broadcast<T: Pod>(&self, values: &mut [T], root: usize) {
        let bytes = size_of_val(values) as c_int;
        // SAFETY: the buffer holds that many bytes, and any bits are a valid `T`.
        unsafe { ffi::MPI_Bcast(values.as_mut_ptr().cast(), bytes, BYTE, root as c_int, WORLD) };
    }

    /// Fails on every rank if `local` failed on any, with the words of the first that did.
    pub fn together<T>(&self, local: Result<T>) -> Result<T> {
        let rank = self.place.rank;
        let describe = |error| format!("rank {rank}: {error}").into_bytes();
        let mut text = local.as_ref().err().map(describe).unwrap_or_default();
        let lens = self.all_gather(text.len());
        let Some(first) = lens.iter().position(|&len| len > 0) else { return local };
        text.resize(lens[first], 0);
        self.broadcast(&mut text, first);
        Err(Error::new(ErrorKind::PeerFailed, String::from_utf8_lossy(&text)))
    }

    /// Ends the whole job, for a failure that may have left other ranks inside a call. Not
    /// collective.
    pub fn abort(&self, error: &Error) -> ! {
        output::complain(format_args!("rank {}: {error}", self.place.rank));
        // SAFETY: MPI is running.
        unsafe { ffi::MPI_Abort(WORLD, 1) };
        std::process::abort()
    }
}
