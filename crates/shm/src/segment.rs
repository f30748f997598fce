//! A block of memory that several processes map.
//!
//! It is a memfd: it has no name to leak, outlives a killed owner, and ignores the size of
//! `/dev/shm`. Other processes may write it at any time, so it is only ever a raw pointer.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use allcomm_types::process::Origin;
use allcomm_types::units::Bytes;
use allcomm_types::{Error, Result};
use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// The largest page that Linux uses. What has to start on a page starts at a multiple of this.
pub(crate) const MAX_PAGE: usize = 64 << 10;

/// One process's mapping of a shared, zero-filled block of memory.
#[derive(Debug)]
pub struct Segment {
    /// The memfd, which is kept only until the other processes have mapped it.
    file: Option<OwnedFd>,
    /// A copy of the mapping's address, to save a load on every access.
    base: usize,
    mapping: Arc<Mmap>,
}

/// A mapping, which is undone when the last segment that uses it is dropped.
#[derive(Debug)]
struct Mmap {
    base: NonNull<u8>,
    len: usize,
    sharing: Sharing,
    origin: Origin,
}

/// Whether other processes can map the same memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sharing {
    Private,
    Shared,
}

// SAFETY: a mapping belongs to the process, and `Segment` hands out only its address.
unsafe impl Send for Mmap {}
// SAFETY: it has no methods, and its fields never change.
unsafe impl Sync for Mmap {}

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
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
            Ok(file)
        };
        let doing = || format!("creating {} of shared memory", Bytes(len));
        Self::map(make().map_err(|error| Error::io(&doing(), error))?)
    }

    /// Makes a segment that no other process can map. It needs no descriptor.
    pub fn private(len: usize) -> Result<Self> {
        let len = len.max(1);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so nothing is mapped over.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags) }
            .map_err(|error| Error::io(&format!("allocating {}", Bytes(len)), error))?;
        Ok(Self::of(None, Sharing::Private, base.cast(), len))
    }

    fn of(file: Option<OwnedFd>, sharing: Sharing, base: *mut u8, len: usize) -> Self {
        let origin = Origin::here();
        let base = NonNull::new(base).expect("mmap never picks address 0");
        let mapping = Arc::new(Mmap { base, len, sharing, origin });
        Self { file, base: base.as_ptr().expose_provenance(), mapping }
    }

    /// Another handle on the same mapping, without the descriptor.
    pub fn alias(&self) -> Self {
        Self { file: None, base: self.base, mapping: self.mapping.clone() }
    }

    /// Whether no other process can map it.
    pub(crate) fn is_private(&self) -> bool {
        self.mapping.sharing == Sharing::Private
    }

    /// What another process needs to [`open`](Self::open) this segment while it lives.
    pub fn locator(&self) -> Result<Locator> {
        let stat = self.stat()?;
        let process = std::process::id().into();
        let descriptor = self.file().as_raw_fd() as u64;
        Ok([process, descriptor, stat.st_dev, stat.st_ino])
    }

    /// A number that is the same in every process that maps the segment, and unlike that of any other live segment.
    pub(crate) fn inode(&self) -> Result<u64> {
        Ok(self.stat()?.st_ino)
    }

    fn stat(&self) -> Result<fs::Stat> {
        fs::fstat(self.file()).map_err(|error| Error::io("sharing memory", error))
    }

    /// Maps another process's segment with no help from it. Unlike a [`Claim`](crate::Claim), this fails
    /// where that process may not be inspected, or is in another pid namespace.
    pub fn open(locator: Locator) -> Option<Self> {
        let [process, descriptor, device, inode] = locator;
        let path = format!("/proc/{process}/fd/{descriptor}");
        let is_the_segment = |stat: fs::Stat| stat.st_dev == device && stat.st_ino == inode;
        // It is looked at first, because opening some other kind of file could have effects.
        if !fs::stat(&path).is_ok_and(is_the_segment) {
            return None;
        }
        let file = fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok()?;
        if !fs::fstat(&file).is_ok_and(is_the_segment) {
            return None;
        }
        let mut segment = Self::map(file).ok()?;
        segment.close_file();
        Some(segment)
    }

    pub(crate) fn map(file: OwnedFd) -> Result<Self> {
        let failed = |error| Error::io("mapping shared memory", error);
        let len = fs::fstat(&file).map_err(failed)?.st_size as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is mapped over.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0) };
        Ok(Self::of(Some(file), Sharing::Shared, base.map_err(failed)?.cast(), len))
    }

    /// Maps a `range` of this segment again, which starts on a page. The result has no descriptor.
    pub(crate) fn map_part(&self, range: Range<usize>) -> Result<Self> {
        assert!(range.end <= self.size());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let offset = range.start as u64;
        // SAFETY: the kernel picks the address, so nothing is mapped over.
        let base = unsafe {
            mm::mmap(ptr::null_mut(), range.len(), access, MapFlags::SHARED, self.file(), offset)
        }
        .map_err(|error| Error::io("mapping shared memory", error))?;
        Ok(Self::of(None, Sharing::Shared, base.cast(), range.len()))
    }

    /// Backs `range` with pages on this process's NUMA node. A lack of memory is then an error
    /// here, and not a SIGBUS in the middle of a collective.
    pub fn reserve(&self, range: Range<usize>) -> Result<()> {
        assert!(range.end <= self.size());
        if range.is_empty() {
            return Ok(());
        }
        let failed = |error| Error::io("reserving shared memory", error);
        if let Some(file) = &self.file {
            let at = range.start as u64;
            let len = range.len() as u64;
            retry_on_intr(|| fs::fallocate(file, FallocateFlags::empty(), at, len))
                .map_err(failed)?;
        }
        let first = range.start - range.start % allcomm_types::process::page_size();
        // SAFETY: this advice changes no contents.
        match unsafe { self.advise(first..range.end, Advice::LinuxPopulateWrite) } {
            Err(error @ (Errno::NOMEM | Errno::FAULT)) => Err(failed(error)),
            // Kernels before 5.14 refuse, and then map each page when it is first touched.
            _ => Ok(()),
        }
    }

    /// Has the pages of `range` that are yet to be reserved come from that NUMA `node`. Returns whether the system allows it.
    pub(crate) fn prefer(&self, range: Range<usize>, node: u32) -> bool {
        const MPOL_PREFERRED: usize = 1;
        const NO_FLAGS: usize = 0;
        /// The kernel reads one bit fewer than it is told.
        const MASK_BITS: usize = u64::BITS as usize + 1;
        assert!(range.end <= self.size());
        let first = self.as_ptr().wrapping_add(range.start);
        let len = range.len();
        let mask = 1u64.checked_shl(node).unwrap_or(0);
        // SAFETY: the range is mapped, a policy changes no contents, and the mask has as many bits as the kernel reads.
        let status = unsafe {
            libc::syscall(libc::SYS_mbind, first, len, MPOL_PREFERRED, &mask, MASK_BITS, NO_FLAGS)
        };
        status == 0
    }

    /// Keeps a sparse segment out of core dumps, which would fill it.
    pub(crate) fn hide_from_dumps(&self) {
        // SAFETY: this advice changes no contents.
        let _ = unsafe { self.advise(0..self.size(), Advice::LinuxDontDump) };
    }

    /// Calls `madvise` on `range`.
    ///
    /// # Safety
    /// `range` starts on a page. If the advice discards its contents, nothing needs them.
    unsafe fn advise(&self, range: Range<usize>, advice: Advice) -> rustix::io::Result<()> {
        assert!(range.end <= self.size());
        // SAFETY: the range is mapped, and the caller vouches for its contents.
        unsafe { mm::madvise(self.as_ptr().wrapping_add(range.start).cast(), range.len(), advice) }
    }

    /// The start of the mapping, aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.base)
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.mapping.len
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_ref().expect("it is closed only after set-up").as_fd()
    }

    /// Gives up the mapping, and keeps the descriptor.
    pub(crate) fn into_file(self) -> OwnedFd {
        self.file.expect("it is closed only after set-up")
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
        let advice = if self.is_private() { Advice::LinuxDontNeed } else { Advice::LinuxRemove };
        // If this fails, the pages go with the segment.
        // SAFETY: the caller promises that the range starts on a page, and that nothing needs what is discarded.
        let _ = unsafe { self.advise(range, advice) };
    }
}

impl Drop for Mmap {
    fn drop(&mut self) {
        // A child lacks the pages that a GPU or a network card has pinned, and may have others there.
        if !self.origin.is_inherited() {
            // SAFETY: this is its own mapping, whose users each hold a `Segment`.
            let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
        }
    }
}

/// The NUMA node that this thread is running on.
pub(crate) fn numa_node() -> u32 {
    let mut node = 0u32;
    let unwanted = ptr::null_mut::<u32>();
    // SAFETY: `getcpu` writes only through the pointers that aren't null.
    unsafe { libc::syscall(libc::SYS_getcpu, unwanted, &mut node, unwanted) };
    node
}

#[test]
fn a_preferred_node_holds_for_every_mapping_of_those_pages_alone() {
    let page = allcomm_types::process::page_size();
    let segment = Segment::create(2 * page).unwrap();
    let other = Segment::open(segment.locator().unwrap()).unwrap();
    if !segment.prefer(page..2 * page, numa_node()) {
        return eprintln!("SKIPPED: this system doesn't allow mbind");
    }
    let policy_at = |at: usize| {
        let mut mode = 0i32;
        let mut mask = [0u64; 16];
        let mask_bits = 8 * size_of_val(&mask);
        let of_address = 2usize;
        // SAFETY: both outputs can be written, and the address is mapped.
        unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &mut mode,
                &mut mask,
                mask_bits,
                other.as_ptr().add(at),
                of_address,
            )
        };
        (mode, mask[0])
    };
    assert_eq!([0, page].map(policy_at), [(0, 0), (1, 1 << numa_node())]);
}
