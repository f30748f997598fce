//! MPI's communicators: our private ones, and those that come from other code or go to it.

use std::collections::BTreeSet;

use allcomm_types::{Error, Result};
use bytemuck::Pod;
use mpi::ffi;

use super::status::call;

/// A live `MPI_Comm`. Its methods need a thread that may call MPI, and those that are collective block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Handle(pub(super) ffi::MPI_Comm);

// SAFETY: a handle is only a name. `Comm::check_thread` keeps threads from MPI where it must.
unsafe impl Send for Handle {}
// SAFETY: it is `Copy` and `Send`, and never changes.
unsafe impl Sync for Handle {}

/// What a rank asks for in a split.
#[derive(Clone, Copy)]
pub(crate) struct SplitKey {
    pub color: usize,
    /// The ranks of one colour are sorted by this.
    pub order: usize,
}

impl Handle {
    /// `MPI_COMM_WORLD`, for use once MPI is running.
    pub fn world() -> Self {
        // SAFETY: the constant is never written.
        Self(unsafe { ffi::RSMPI_COMM_WORLD })
    }

    /// Takes C's handle, and checks that it is that of an intracommunicator.
    ///
    /// # Safety
    /// MPI is running, and the handle is null or stays live while the result is used.
    pub unsafe fn from_raw(raw: usize) -> Result<Self> {
        let comm = ffi::MPI_Comm(raw as _);
        // SAFETY: the constant is never written.
        if raw == 0 || comm == unsafe { ffi::RSMPI_COMM_NULL } {
            return Err(Error::invalid("the communicator is null"));
        }
        let mut is_inter = 0;
        // SAFETY: MPI is running, and the caller keeps a handle that is not null live.
        unsafe { call!(MPI_Comm_test_inter(comm, &mut is_inter)) }?;
        if is_inter != 0 {
            return Err(Error::invalid("it is an intercommunicator; merge it first"));
        }
        Ok(Self(comm))
    }

    /// C's handle for Fortran's.
    ///
    /// # Safety
    /// MPI is running.
    pub unsafe fn raw_of_fortran(fortran: i32) -> usize {
        // SAFETY: the conversion needs only that MPI is running, which the caller has seen to.
        unsafe { ffi::RSMPI_Comm_f2c(fortran) }.0 as usize
    }

    pub fn to_raw(self) -> usize {
        self.0.0 as usize
    }

    pub fn to_fortran(self) -> i32 {
        // SAFETY: the communicator is live.
        unsafe { ffi::RSMPI_Comm_c2f(self.0) }
    }

    pub fn rank(self) -> Result<usize> {
        let mut rank = 0;
        // SAFETY: the communicator is live.
        unsafe { call!(MPI_Comm_rank(self.0, &mut rank)) }?;
        Ok(rank as usize)
    }

    pub fn size(self) -> Result<usize> {
        let mut size = 0;
        // SAFETY: the communicator is live.
        unsafe { call!(MPI_Comm_size(self.0, &mut size)) }?;
        Ok(size as usize)
    }

    /// Has `make` create a communicator, and sets its errors to return. The result is `None` if this rank gets none.
    fn make(make: impl FnOnce(&mut ffi::MPI_Comm) -> Result<()>) -> Result<Option<Self>> {
        // SAFETY: the constants are never written, and the call gets the new, live communicator.
        unsafe {
            let mut raw = ffi::RSMPI_COMM_NULL;
            make(&mut raw)?;
            if raw == ffi::RSMPI_COMM_NULL {
                return Ok(None);
            }
            call!(MPI_Comm_set_errhandler(raw, ffi::RSMPI_ERRORS_RETURN)).map(|()| Some(Self(raw)))
        }
    }

    /// Collective. `MPI_Comm_dup` would run the program's callbacks, to copy its attributes.
    pub fn duplicate(self) -> Result<Self> {
        // SAFETY: the communicator is live, and the group is freed once.
        let made = Self::make(|raw| unsafe {
            let mut group = ffi::RSMPI_GROUP_EMPTY;
            call!(MPI_Comm_group(self.0, &mut group))?;
            call!(MPI_Comm_create(self.0, group, raw)).and(call!(MPI_Group_free(&mut group)))
        })?;
        Ok(made.expect("a duplicate is never null"))
    }

    /// Collective over these `ranks` of the world, this one among them.
    pub fn of_world_ranks(ranks: &[usize]) -> Result<Self> {
        let own = Self::world().rank()?;
        let size = Self::world().size()?;
        let distinct = BTreeSet::from_iter(ranks);
        if distinct.len() < ranks.len()
            || !ranks.contains(&own)
            || ranks.iter().any(|&rank| rank >= size)
        {
            return Err(Error::invalid(format!(
                "{ranks:?} is not a group of {size} ranks that has rank {own}"
            )));
        }
        let ranks = Vec::from_iter(ranks.iter().map(|&rank| rank as i32));
        // SAFETY: the ranks are the world's, and each group is freed once.
        let made = Self::make(|raw| unsafe {
            let mut all = ffi::RSMPI_GROUP_EMPTY;
            let mut group = ffi::RSMPI_GROUP_EMPTY;
            call!(MPI_Comm_group(Self::world().0, &mut all))?;
            call!(MPI_Group_incl(all, ranks.len() as i32, ranks.as_ptr(), &mut group))?;
            let made = call!(MPI_Comm_create_group(Self::world().0, group, 0, raw));
            made.and(call!(MPI_Group_free(&mut group))).and(call!(MPI_Group_free(&mut all)))
        })?;
        Ok(made.expect("this rank is in the group"))
    }

    /// Collective: a duplicate whose errors end the job, as other libraries expect.
    pub fn duplicate_for_others(self) -> Result<Self> {
        let made = self.duplicate()?;
        // SAFETY: the communicator is live, and the constant is never written.
        unsafe { call!(MPI_Comm_set_errhandler(made.0, ffi::RSMPI_ERRORS_ARE_FATAL)) }
            .map(|()| made)
    }

    /// Collective: the communicator of the ranks that pass the same colour. A rank that passes no key gets none.
    pub fn split(self, key: Option<SplitKey>) -> Result<Option<Self>> {
        // SAFETY: the communicator is live, and the constant is never written.
        Self::make(|raw| unsafe {
            let color = key.map_or(ffi::RSMPI_UNDEFINED, |key| key.color as i32);
            let order = key.map_or(0, |key| key.order as i32);
            call!(MPI_Comm_split(self.0, color, order, raw))
        })
    }

    /// Collective: the `value` of each rank that can share memory with this one.
    pub fn gather_on_node<T: Pod>(self, value: T) -> Result<Vec<T>> {
        // SAFETY: the communicator is live, and the constants are never written.
        let node = Self::make(|raw| unsafe {
            call!(MPI_Comm_split_type(
                self.0,
                ffi::RSMPI_COMM_TYPE_SHARED,
                0,
                ffi::RSMPI_INFO_NULL,
                raw
            ))
        })?;
        OwnedHandle(node.expect("every rank is on a node")).0.all_gather(value)
    }

    /// Collective: every rank's `value`.
    pub fn all_gather<T: Pod>(self, value: T) -> Result<Vec<T>> {
        let mut all = vec![value; self.size()?];
        let src = (&raw const value).cast();
        let dst = all.as_mut_ptr().cast();
        let len = size_of::<T>() as i32;
        // SAFETY: there is room for every rank's value, and any bits are a `T`.
        unsafe {
            call!(PMPI_Allgather(
                src,
                len,
                ffi::RSMPI_UINT8_T,
                dst,
                len,
                ffi::RSMPI_UINT8_T,
                self.0
            ))
        }?;
        Ok(all)
    }

    /// # Safety
    /// No copy of it is used again.
    pub unsafe fn free(mut self) {
        // SAFETY: the communicator is live, and the caller uses no copy of the handle afterwards.
        unsafe { ffi::MPI_Comm_free(&mut self.0) };
    }
}

/// A communicator that is freed when dropped, which must happen where MPI may be called.
#[derive(Debug)]
pub(crate) struct OwnedHandle(pub Handle);

impl Drop for OwnedHandle {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        unsafe { self.0.free() }
    }
}
