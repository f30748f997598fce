//! A block of memory that several processes map.
//!
//! It is a memfd: it has no name to leak, outlives a killed owner, and ignores the size of
//! `/dev/shm`. Other processes may write it at any time, so it is only ever a raw pointer.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use allcomm_types::process::Origin;
use allcomm_types::units::Bytes;
use allcomm_types::{Error, Result};
use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// One process's mapping of a shared, zero-filled block of memory.
#[derive(Debug)]
pub struct Segment {
    file: Option<OwnedFd>,
    base: NonNull<u8>,
    len: usize,
    origin: Origin,
}

// SAFETY: a mapping belongs to the process, and `Segment` hands out only its address.
unsafe impl Send for Segment {}
// SAFETY: the methods that take `&self` make only system calls that any thread may.
unsafe impl Sync for Segment {}

/// Where another process on the node finds a segment: a process, a descriptor, a device and an inode.
pub type Locator = [u64; 4];

impl Segment {
    /// Makes a segment whose pages are not yet [reserved](Self::reserve).
    pub fn create(len: usize) -> Result<Self> {
        let make = || {
            // Past `ulimit -f`, the kernel would kill the process instead of refusing.
            if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
                return Err(Errno::FBIG);
            }
            let file =
                fs::memfd_create("allcomm", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, len.max(1) as u64)?;
            // Were a peer to shrink the file, reading the mapping would raise SIGBUS.
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW).map(|()| file)
        };
        let doing = || format!("creating {} of shared memory", Bytes(len));
        Self::map(make().map_err(|error| Error::io(&doing(), error))?)
    }

    /// Memory that no other process can map, for which a lack of descriptors is no obstacle.
    pub(crate) fn private(len: usize) -> Result<Self> {
        let (len, access) = (len.max(1), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so nothing is mapped over.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }
            .map_err(|error| Error::io(&format!("allocating {}", Bytes(len)), error))?;
        let base = NonNull::new(base.cast()).expect("mmap never picks address 0");
        Ok(Self { file: None, base, len, origin: Origin::here() })
    }

    /// What another process needs to [`open`](Self::open) this segment while it lives.
    pub fn locator(&self) -> Result<Locator> {
        let stat = fs::fstat(self.file()).map_err(|error| Error::io("sharing memory", error))?;
        Ok([std::process::id().into(), self.file().as_raw_fd() as u64, stat.st_dev, stat.st_ino])
    }

    /// Maps another process's segment with no help from it. Unlike a [`Claim`](crate::Claim), this fails
    /// where that process may not be inspected, or is in another pid namespace.
    pub fn open([process, descriptor, device, inode]: Locator) -> Option<Self> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        let is_it = |stat: fs::Stat| (stat.st_dev, stat.st_ino) == (device, inode);
        // Looking first, because opening some other kind of file could have effects.
        fs::stat(&path).is_ok_and(is_it).then_some(())?;
        let file = fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let mut segment = fs::fstat(&file).is_ok_and(is_it).then(|| Self::map(file).ok())??;
        segment.close_file();
        Some(segment)
    }

    pub(crate) fn map(file: OwnedFd) -> Result<Self> {
        let failed = |error| Error::io("mapping shared memory", error);
        let len = fs::fstat(&file).map_err(failed)?.st_size as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is mapped over.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0) };
        let base = NonNull::new(base.map_err(failed)?.cast()).expect("mmap never picks address 0");
        Ok(Self { file: Some(file), base, len, origin: Origin::here() })
    }

    /// Backs `range` with pages on this process's NUMA node. A lack of memory is then an error
    /// here, and not a SIGBUS in the middle of a collective.
    pub fn reserve(&self, range: Range<usize>) -> Result<()> {
        assert!(range.end <= self.len);
        if range.is_empty() {
            return Ok(());
        }
        let (at, len) = (range.start as u64, range.len() as u64);
        retry_on_intr(|| fs::fallocate(self.file(), FallocateFlags::empty(), at, len))
            .map_err(|error| Error::io("reserving shared memory", error))?;
        // Mapping the pages now only saves faults later, and kernels before 5.14 refuse.
        let first = range.start - range.start % allcomm_types::process::page_size();
        let start = self.as_ptr().wrapping_add(first).cast();
        // SAFETY: the range is mapped, and this advice changes no contents.
        let _ = unsafe { mm::madvise(start, range.end - first, Advice::LinuxPopulateWrite) };
        Ok(())
    }

    /// The start of the mapping, aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_ref().expect("it is closed only after set-up").as_fd()
    }

    /// Gives up the descriptor, after which only the mapping can be used.
    pub fn close_file(&mut self) {
        self.file = None;
    }

    /// Gives the pages that `range` touches back to the system. They read as zeros afterwards.
    ///
    /// # Safety
    /// It starts on a page, and nothing needs the contents.
    pub(crate) unsafe fn release(&self, range: Range<usize>) {
        // SAFETY: the caller's promise. If it fails, the pages go with the segment.
        let _ = unsafe {
            mm::madvise(
                self.as_ptr().wrapping_add(range.start).cast(),
                range.len(),
                Advice::LinuxRemove,
            )
        };
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // A child lacks the pages that a GPU or a network card has pinned, and may have others there.
        if !self.origin.is_inherited() {
            // SAFETY: this is its own mapping, whose users hold the `Segment`.
            let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
        }
    }
}
