//! Host arrays in memory that the node's other ranks have mapped.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use allcomm_device::{Device, Pinned};
use allcomm_shm::{Segment, Share, process_token};
use allcomm_types::trace::{Phase, Span};
use allcomm_types::{Element, Error, ErrorKind, Layout, Result};

use crate::call::{Call, Collective};
use crate::engine::{Engine, Outcome, confirm};
use crate::host::{share_segment, split_off_node};
use crate::topology::Topology;
use crate::{Communicator, Route};

/// This rank's own array, in memory that its node shares; see [`Communicator::shared_array`]. It
/// dereferences to a slice of its elements.
///
/// Other ranks read it only during a collective that it is passed to, and never write it.
pub struct SharedArray<T> {
    /// Comes first, so that it is unpinned before it is freed.
    pinned: Option<Pinned>,
    memory: Memory,
    layout: Layout,
    element: PhantomData<T>,
}

enum Memory {
    Shared(Share),
    /// Whole pages, and where the first starts.
    Private(Vec<u8>, usize),
}

const PAGE: usize = 4096;

impl Communicator {
    /// An array of zeros that collectives read in place, which saves each rank a copy. All ranks call it
    /// together, each with any `layout`: a length, a shape or a [`Layout`].
    ///
    /// Shared and private buffers mix freely in a call, and any part of the array will do. On the `mpi`
    /// route it is ordinary memory.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut field = world.shared_array::<f64>([100, 100])?;
    /// field.fill(1.0);
    /// world.all_reduce_in_place(&mut field, allcomm::Op::Sum)?;
    /// assert_eq!(field[0], world.size() as f64);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn shared_array<T: Element>(&self, layout: impl Into<Layout>) -> Result<SharedArray<T>> {
        let (call, layout) = (Call::bare(Collective::SharedArray), layout.into());
        let memory = self.engine().perform(&call, |engine| {
            let bytes = engine.agree(&call, layout.bytes(T::TYPE), &"")?;
            allocate(engine, &self.shared.facts.topology, bytes)
        })?;
        Ok(SharedArray { pinned: None, memory, layout, element: PhantomData })
    }
}

fn allocate(engine: &mut Engine, topology: &Topology, bytes: usize) -> Outcome<Memory> {
    let _span = Span::of(Phase::SetUp);
    engine.set_up_host()?;
    let comm = engine.comm();
    if engine.host().choice().is_some_and(|choice| choice.route == Route::Mpi) {
        let values = confirm(comm, allcomm_types::zeroed_vec::<u8>(bytes + 2 * PAGE))?;
        let start = values.as_ptr().align_offset(PAGE);
        return Ok(Memory::Private(values, start));
    }
    let split = split_off_node(comm, topology)?;
    let node = split.as_deref().unwrap_or(comm);
    let wishes = node.all_gather(&[[bytes as u64, process_token()]])?;
    let (sizes, members): (Vec<_>, _) =
        wishes.iter().map(|wish| (wish[0] as usize, wish[1])).unzip();
    let size = confirm(comm, within_memory(Share::extent(&sizes)))?;
    let take = |segment: Segment| Share::new(segment, &sizes, node.rank(), members);
    let share = share_segment(comm, node, size, take)?;
    share.publish();
    // No rank may lend its array, on any communicator, before all can find it.
    confirm(comm, Ok(Memory::Shared(share)))
}

/// The kernel would not refuse more shared memory than it has, but kill a process once it ran out.
fn within_memory(size: Option<usize>) -> Result<usize> {
    // SAFETY: it only reads two of the system's figures.
    let [pages, page] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    let memory = (pages as usize).saturating_mul(page as usize);
    size.filter(|&size| size < memory).ok_or_else(|| {
        let message =
            format!("the ranks of this node ask for more than its {memory} bytes of memory");
        Error::new(ErrorKind::OutOfMemory, message)
    })
}

impl<T: Element> SharedArray<T> {
    /// The shape and memory order.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The same bytes with another element type and layout, or the array back if those need another size.
    pub fn cast<U: Element>(self, layout: impl Into<Layout>) -> Result<SharedArray<U>, Self> {
        let layout = layout.into();
        if layout.bytes(U::TYPE).ok() != Some(size_of_val(&*self)) {
            return Err(self);
        }
        Ok(SharedArray { pinned: self.pinned, memory: self.memory, layout, element: PhantomData })
    }

    /// Lets `device` copy to and from it at the full speed of the bus. Not a collective call.
    pub fn pin(&mut self, device: &Device) -> Result<()> {
        if self.pinned.is_none() && !self.is_empty() {
            let (_span, bytes) = (Span::call("pin", Phase::SetUp), size_of_val(&**self));
            // SAFETY: the memory outlives the pin, and no other array has a page of it.
            self.pinned = Some(unsafe { Pinned::existing(device, self.start(), bytes, ()) }?);
        }
        Ok(())
    }

    /// Whether it has been [pinned](Self::pin).
    pub fn is_pinned(&self) -> bool {
        self.pinned.is_some()
    }

    #[inline]
    fn start(&mut self) -> *mut u8 {
        match &mut self.memory {
            Memory::Shared(share) => share.as_ptr(),
            Memory::Private(values, start) => values.as_mut_ptr().wrapping_add(*start),
        }
    }
}

impl<T: Element> Deref for SharedArray<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        let start = match &self.memory {
            Memory::Shared(share) => share.as_ptr(),
            Memory::Private(values, start) => values.as_ptr().wrapping_add(*start),
        };
        // SAFETY: the memory holds the elements, any bits are a `T`, and no other process writes it.
        unsafe { slice::from_raw_parts(start.cast(), self.layout.len()) }
    }
}

impl<T: Element> DerefMut for SharedArray<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and no other process reads it unless a call has borrowed it.
        unsafe { slice::from_raw_parts_mut(self.start().cast(), self.layout.len()) }
    }
}

impl<T: Element> fmt::Debug for SharedArray<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedArray({} x {})", self.layout, T::TYPE)
    }
}
