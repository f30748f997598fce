//! A private MPI communicator, and the small blocking collectives that set-up and error reports use.
//!
//! These can't be interrupted, so they are used only once all ranks are known to be in the same
//! call, and always under the watchdog.

use std::ops::Deref;
use std::sync::Arc;

use allcomm_types::{Error, ErrorKind, Result};
use bytemuck::Pod;

use super::{call, ffi};
use crate::link::watch::Watch;

#[derive(Debug)]
pub(crate) struct Comm {
    raw: ffi::MPI_Comm,
    rank: usize,
    size: usize,
    watch: Arc<Watch>,
}

// SAFETY: a handle is only a name. `Runtime::check_thread` keeps threads from MPI where it must.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

/// A [`Comm`] that is freed when dropped, which must happen where MPI may be called.
#[derive(Debug)]
pub(crate) struct OwnedComm(Comm);

impl Deref for OwnedComm {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.0
    }
}

impl Drop for OwnedComm {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        unsafe { self.0.free() }
    }
}

impl Comm {
    /// A duplicate of `parent` whose errors return. The caller [frees](Self::free) it.
    ///
    /// # Safety
    /// `parent` is a live intracommunicator.
    pub unsafe fn duplicate(parent: ffi::MPI_Comm, watch: Arc<Watch>) -> Result<Self> {
        // `MPI_Comm_dup` would run the program's callbacks, to copy its attributes.
        // SAFETY: the caller's promise, and the group is freed once.
        let made = Self::make(watch, |raw| unsafe {
            let mut group = ffi::RSMPI_GROUP_EMPTY;
            call!(MPI_Comm_group(parent, &mut group))?;
            call!(MPI_Comm_create(parent, group, raw)).and(call!(MPI_Group_free(&mut group)))
        })?;
        Ok(made.expect("a duplicate is never null"))
    }

    fn make(
        watch: Arc<Watch>,
        make: impl FnOnce(&mut ffi::MPI_Comm) -> Result<()>,
    ) -> Result<Option<Self>> {
        // SAFETY: the constants are never written, and the calls get the new, live communicator.
        unsafe {
            let mut raw = ffi::RSMPI_COMM_NULL;
            watch.blocking(|| make(&mut raw))?;
            if raw == ffi::RSMPI_COMM_NULL {
                return Ok(None);
            }
            call!(MPI_Comm_set_errhandler(raw, ffi::RSMPI_ERRORS_RETURN))?;
            Self::borrow(raw, watch).map(Some)
        }
    }

    /// # Safety
    /// `raw` is an intracommunicator that outlives the result.
    pub unsafe fn borrow(raw: ffi::MPI_Comm, watch: Arc<Watch>) -> Result<Self> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the caller's promise, and both can be written.
        unsafe { call!(MPI_Comm_rank(raw, &mut rank)).and(call!(MPI_Comm_size(raw, &mut size))) }?;
        Ok(Self { raw, rank: rank as usize, size: size as usize, watch })
    }

    /// The ranks that pass the same `color`, ordered by `key` and then by rank.
    pub fn split(&self, color: Option<usize>, key: usize) -> Result<Option<OwnedComm>> {
        Ok(self.split_unowned(color, key)?.map(OwnedComm))
    }

    /// The same by a colour and a key, with a watch of its own. The caller frees it.
    pub fn split_off(&self, place: Option<(usize, usize)>) -> Result<Option<Self>> {
        let (color, key) = place.unzip();
        let group = self.split_unowned(color, key.unwrap_or(0))?;
        Ok(group.map(|group| Self { watch: Watch::new(self.watch.limits()), ..group }))
    }

    fn split_unowned(&self, color: Option<usize>, key: usize) -> Result<Option<Self>> {
        // SAFETY: the communicator is live.
        Self::make(self.watch.clone(), |raw| unsafe {
            let color = color.map_or(ffi::RSMPI_UNDEFINED, |color| color as i32);
            call!(MPI_Comm_split(self.raw, color, key as i32, raw))
        })
    }

    /// A duplicate whose errors end the job, as other libraries expect. The caller frees it.
    pub fn duplicate_for_others(&self) -> Result<Self> {
        // SAFETY: both communicators are live.
        unsafe {
            let comm = Self::duplicate(self.raw, self.watch.clone())?;
            call!(MPI_Comm_set_errhandler(comm.raw, ffi::RSMPI_ERRORS_ARE_FATAL)).map(|()| comm)
        }
    }

    pub fn into_owned(self) -> OwnedComm {
        OwnedComm(self)
    }

    /// The ranks that can share memory with this one.
    pub fn split_by_node(&self) -> Result<OwnedComm> {
        // SAFETY: the communicator is live.
        let split = |raw: &mut _| unsafe {
            call!(MPI_Comm_split_type(
                self.raw,
                ffi::RSMPI_COMM_TYPE_SHARED,
                0,
                ffi::RSMPI_INFO_NULL,
                raw
            ))
        };
        Ok(OwnedComm(Self::make(self.watch.clone(), split)?.expect("every rank is on a node")))
    }

    /// # Safety
    /// It is never used again.
    pub unsafe fn free(&self) {
        // SAFETY: the caller's promise.
        unsafe { ffi::MPI_Comm_free(&mut { self.raw }) };
    }

    #[inline]
    pub fn raw(&self) -> ffi::MPI_Comm {
        self.raw
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn watch(&self) -> &Watch {
        &self.watch
    }

    /// Every rank's `part`, which is equally long on all.
    pub fn all_gather<T: Pod>(&self, part: &[T]) -> Result<Vec<T>> {
        let mut whole = vec![T::zeroed(); part.len() * self.size];
        let (src, dst, bytes) =
            (part.as_ptr().cast(), whole.as_mut_ptr().cast(), size_of_val(part) as i32);
        // SAFETY: `whole` has room for every rank's part.
        self.watch.blocking(|| unsafe {
            call!(PMPI_Allgather(
                src,
                bytes,
                ffi::RSMPI_UINT8_T,
                dst,
                bytes,
                ffi::RSMPI_UINT8_T,
                self.raw
            ))
        })?;
        Ok(whole)
    }

    /// What each rank has for this one, where `values` has one for each.
    pub fn all_to_all<T: Pod>(&self, values: &[T]) -> Result<Vec<T>> {
        assert_eq!(values.len(), self.size);
        let mut received = values.to_vec();
        let (src, dst, n) =
            (values.as_ptr().cast(), received.as_mut_ptr().cast(), size_of::<T>() as i32);
        // SAFETY: both hold a value for each rank.
        self.watch.blocking(|| unsafe {
            call!(PMPI_Alltoall(src, n, ffi::RSMPI_UINT8_T, dst, n, ffi::RSMPI_UINT8_T, self.raw))
        })?;
        Ok(received)
    }

    /// `root`'s `value`.
    pub fn broadcast<T: Pod>(&self, mut value: T, root: usize) -> Result<T> {
        let (address, bytes) = ((&raw mut value).cast(), size_of::<T>() as i32);
        // SAFETY: any bits are a valid `T`.
        self.watch.blocking(|| unsafe {
            call!(PMPI_Bcast(address, bytes, ffi::RSMPI_UINT8_T, root as i32, self.raw))
        })?;
        Ok(value)
    }

    /// `root`'s `text`, cut to a kilobyte.
    pub fn broadcast_text(&self, text: &str, root: usize) -> Result<String> {
        Ok(unpad(&self.broadcast(pad(text), root)?))
    }

    /// The first rank on which `mine` is true, or else the number of ranks.
    pub fn first_where(&self, mine: bool) -> Result<usize> {
        let (mine, mut first) = (if mine { self.rank } else { self.size } as i32, 0);
        let (src, dst) = ((&raw const mine).cast(), (&raw mut first).cast());
        // SAFETY: both are one `i32`.
        self.watch.blocking(|| unsafe {
            call!(PMPI_Allreduce(src, dst, 1, ffi::RSMPI_INT32_T, ffi::RSMPI_MIN, self.raw))
        })?;
        Ok(first as usize)
    }

    /// Makes a failure on any rank a failure on all: a rank's own error where it has one, and
    /// elsewhere `PeerFailed` with the first such rank's cause. The outer error is MPI's.
    pub fn confirm<T>(&self, local: Result<T>) -> Result<Result<T>> {
        let first = self.first_where(local.is_err())?;
        if first == self.size {
            return Ok(local);
        }
        let cause = local.as_ref().err().map(Error::to_string).unwrap_or_default();
        let cause = self.broadcast_text(&cause, first)?;
        let message = format!("rank {first} failed: {cause}");
        Ok(local.and(Err(Error::new(ErrorKind::PeerFailed, message).blaming([first]))))
    }
}

type Padded = [u8; 1024];

fn pad(text: &str) -> Padded {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}

fn unpad(text: &Padded) -> String {
    String::from_utf8_lossy(text).trim_end_matches('\0').into()
}
