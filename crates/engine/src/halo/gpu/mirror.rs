//! A halo's cells of device fields, and the kernels that pack them, unpack them and fold them.
//!
//! Packed, they are all edges' owned cells and then all their ghosts, each cell with its fields side by side. So what goes
//! to one neighbour is in one piece, however many fields there are.

use std::array::from_fn;
use std::ops::Range;
use std::ptr::null;
use std::sync::OnceLock;

use allcomm_device::driver::{Direction, RawStream};
use allcomm_device::kernel::{Accumulation, Face, Faces, Fields, Guard, Kernel};
use allcomm_device::{Allocation, Device, Pinned};
use allcomm_types::{Reduction, Result};

use crate::halo::cells::{Edge, GHOSTS, OWNED};
use crate::model::fallible;

/// Where and how a kernel runs.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub stream: RawStream,
    pub guard: Guard,
    /// From an outbox to its twin, for faces that are packed in those.
    pub half: usize,
}

impl Launch {
    pub fn on(stream: RawStream) -> Self {
        Self { stream, guard: Guard::NONE, half: 0 }
    }
}

/// The `unsafe` methods need fields that have the edges' cells, at most [`room`](Self::room) of them, and memory that
/// stays valid until the work is over.
#[derive(Debug)]
pub(crate) struct Mirror {
    device: Device,
    /// The bytes of an element.
    pub size: usize,
    pub room: usize,
    /// Where each kind of cell lies among the packed ones.
    kinds: [Range<usize>; 2],
    /// Four lists: where each packed cell lies in a field, and the three of an [`Accumulation`].
    lists: Allocation,
    starts: [usize; 4],
    packed: Allocation,
    host: OnceLock<Pinned>,
}

impl Mirror {
    pub fn new(device: &Device, edges: &[Edge], size: usize, room: usize) -> Result<Self> {
        let cells = edges.iter().flat_map(|edge| &edge.cells).map(|cells| cells.len()).sum();
        let mut indices = fallible::with_capacity(cells)?;
        edges.iter().for_each(|edge| edge.cells[OWNED].list(&mut indices));
        let owned = indices.len();
        edges.iter().for_each(|edge| edge.cells[GHOSTS].list(&mut indices));
        // A cell takes its ghosts in the order of the edges. A stable sort would allocate.
        let mut ghosts = fallible::collect(0..owned)?;
        ghosts.sort_unstable_by_key(|&place| (indices[place], place));
        let mut owners = Vec::new();
        let mut firsts = vec![0];
        for run in ghosts.chunk_by(|&a, &b| indices[a] == indices[b]) {
            let end = firsts[owners.len()] + run.len();
            fallible::push(&mut firsts, end)?;
            fallible::push(&mut owners, indices[run[0]])?;
        }
        let parts = [indices, owners, firsts, ghosts];
        let starts = from_fn(|list| parts[..list].iter().map(Vec::len).sum());
        let mut all: Vec<usize> = fallible::with_capacity(parts.iter().map(Vec::len).sum())?;
        for part in parts {
            all.extend(part);
        }
        let lists = Allocation::new(device, size_of_val(&all[..]))?;
        let stream = device.new_stream()?;
        // SAFETY: both hold the lists, and the stream has drained, or died, before they are freed.
        unsafe { stream.copy(Direction::Up, all.as_ptr().cast(), lists.as_ptr(), lists.size()) }
            .and(stream.synchronize())?;
        let packed = Allocation::new(device, cells * size * room)?;
        let kinds = [0..owned, owned..cells];
        Ok(Self {
            device: device.clone(),
            size,
            room,
            kinds,
            lists,
            starts,
            packed,
            host: OnceLock::new(),
        })
    }

    fn list(&self, number: usize) -> *const usize {
        self.lists.as_ptr().cast::<usize>().wrapping_add(self.starts[number])
    }

    /// Where cell `index` is packed on the device, with so many `fields`.
    pub fn packed(&self, index: usize, fields: usize) -> *mut u8 {
        self.packed.as_ptr().wrapping_add(index * fields * self.size)
    }

    /// Where all cells are packed on the host.
    pub fn on_host(&self) -> Result<*mut u8> {
        if let Some(host) = self.host.get() {
            return Ok(host.as_ptr());
        }
        Pinned::new(&self.device, self.packed.size())
            .map(|host| self.host.get_or_init(|| host).as_ptr())
    }

    /// As many as a kernel takes at a time, with the bytes before them in a packed cell.
    fn batches(&self, fields: &[*mut u8]) -> impl Iterator<Item = (Fields, usize)> {
        let stride = fields.len() as u32;
        let size = self.size as u32;
        fields.chunks(Fields::MAX).enumerate().map(move |(index, batch)| {
            let addresses = from_fn(|at| batch.get(at).copied().unwrap_or_default());
            (
                Fields { addresses, count: batch.len() as u32, stride, size },
                index * Fields::MAX * self.size,
            )
        })
    }

    /// Enqueues the copies between `faces` of the fields and their packed cells.
    pub unsafe fn copy_faces(
        &self,
        fields: &[*mut u8],
        faces: impl Iterator<Item = Face> + Clone,
        packs: bool,
        launch: Launch,
    ) -> Result<()> {
        self.batches(fields).try_for_each(|(fields, skip)| {
            let faces =
                faces.clone().map(|face| Face { packed: face.packed.wrapping_add(skip), ..face });
            // SAFETY: the caller's promise.
            unsafe { self.launch_faces((fields, self.list(0)), faces, packs, launch) }
        })
    }

    /// The same for `faces` that count the elements which are packed here.
    pub unsafe fn copy_packed(
        &self,
        faces: impl Iterator<Item = Face>,
        packs: bool,
        launch: Launch,
    ) -> Result<()> {
        let (fields, _) = self.batches(&[self.packed.as_ptr()]).next().expect("there is one");
        // SAFETY: the caller's promise.
        unsafe { self.launch_faces((fields, null()), faces, packs, launch) }
    }

    unsafe fn launch_faces(
        &self,
        (fields, indices): (Fields, *const usize),
        faces: impl Iterator<Item = Face>,
        packs: bool,
        Launch { stream, guard, half }: Launch,
    ) -> Result<()> {
        let mut faces = faces.filter(|face| face.cells > 0).peekable();
        while faces.peek().is_some() {
            let faces = from_fn(|_| faces.next().unwrap_or_default());
            let all = Faces { guard, fields, indices, half, packs, faces };
            // SAFETY: the callers' promise.
            unsafe { self.device.driver().launch(Kernel::Faces(&all), stream) }?;
        }
        Ok(())
    }

    fn whole(&self, kind: usize, fields: usize) -> impl Iterator<Item = Face> + Clone {
        let first = self.kinds[kind].start;
        let cells = self.kinds[kind].len();
        std::iter::once(Face { first, cells, packed: self.packed(first, fields), meetings: null() })
    }

    /// Enqueues the packing of one `kind` of cell.
    pub unsafe fn pack(&self, fields: &[*mut u8], kind: usize, launch: Launch) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy_faces(fields, self.whole(kind, fields.len()), true, launch) }
    }

    /// Enqueues the writing of the packed ghosts, or else with a `reduction` the fold into the owned cells.
    pub unsafe fn unpack(
        &self,
        fields: &[*mut u8],
        reduction: Option<Reduction>,
        launch: Launch,
    ) -> Result<()> {
        let Some(reduction) = reduction else {
            // SAFETY: the caller's promise, and no ghost comes twice.
            return unsafe {
                self.copy_faces(fields, self.whole(GHOSTS, fields.len()), false, launch)
            };
        };
        self.batches(fields).filter(|_| !self.kinds[OWNED].is_empty()).try_for_each(
            |(fields, skip)| {
                let all = Accumulation {
                    guard: launch.guard,
                    fields,
                    owners: self.list(1),
                    starts: self.list(2),
                    ghosts: self.list(3),
                    packed: self.packed.as_ptr().wrapping_add(skip),
                    count: self.starts[2] - self.starts[1],
                    element: reduction.element() as u32,
                    op: reduction.op() as u32,
                };
                // SAFETY: the caller's promise.
                unsafe { self.device.driver().launch(Kernel::Accumulation(&all), launch.stream) }
            },
        )
    }

    /// Enqueues the copy of one `kind` of packed cell to or from the host.
    pub unsafe fn carry(
        &self,
        direction: Direction,
        kind: usize,
        fields: usize,
        stream: RawStream,
    ) -> Result<()> {
        let cells = &self.kinds[kind];
        let cell = fields * self.size;
        let on_device = self.packed(cells.start, fields);
        let on_host = self.on_host()?.wrapping_add(cells.start * cell);
        let (src, dst) =
            if direction == Direction::Down { (on_device, on_host) } else { (on_host, on_device) };
        match cells.len() * cell {
            0 => Ok(()),
            // SAFETY: the caller's promise, and both sides have room.
            bytes => unsafe { self.device.driver().copy(direction, src, dst, bytes, stream) },
        }
    }
}
