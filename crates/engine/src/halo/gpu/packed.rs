//! A halo's packed cells on a GPU, and the kernels that pack them, unpack them and fold them.
//!
//! Packed, the cells are all edges' owned cells and then all their ghosts, each cell with its fields side by side. So what
//! goes to one neighbour is in one piece, however many fields there are. A *face* is such a piece: the cells of one kind
//! that a rank shares with one neighbour.
//!
//! A kernel takes fields whose cells have one size. So in a mixed exchange, a face has all cells of the first run of such
//! fields, and then those of the next run. To all that only moves faces, that looks like one field with long elements.

use std::array::from_fn;
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use allcomm_device::driver::{Direction, RawStream};
use allcomm_device::kernel::{Accumulation, Face, Faces, Fields, Guard, Kernel};
use allcomm_device::{Allocation, Device, Pinned};
use allcomm_types::{Reduction, Result};

use crate::backend::device::{OutboxRounds, Turn};
use crate::halo::edge::{CellKind, Edge};
use crate::halo::mixed::SizedField;
use crate::model::fallible;

/// Where and how a kernel runs. It can be made only from a call's turn, so its stream is live.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    stream: RawStream,
    guard: Guard,
    /// The bytes from an outbox to its twin, for faces that are packed in those.
    outbox_size: usize,
}

impl Launch {
    /// The launch of a kernel that uses no outbox.
    pub fn of(turn: &Turn) -> Self {
        Self { stream: turn.stream(), guard: Guard::NONE, outbox_size: 0 }
    }

    /// The launch of a kernel in the `rounds` of an exchange through outboxes of that size.
    pub fn in_rounds(rounds: &OutboxRounds, outbox_size: usize) -> Self {
        Self { stream: rounds.stream(), guard: rounds.guard(), outbox_size }
    }
}

/// Which way a kernel copies a face.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FaceCopy {
    /// To the face's packed place.
    Pack,
    /// From that place.
    Unpack,
}

/// The lists of indices that the kernels read. They lie one after the other in device memory.
#[derive(Debug)]
struct IndexLists {
    memory: Allocation,
    /// Where each packed cell lies in a field.
    cells: Range<usize>,
    /// The three lists of an [`Accumulation`].
    owners: Range<usize>,
    starts: Range<usize>,
    ghosts: Range<usize>,
}

impl IndexLists {
    /// The edges have so many `cells` in all, each of so many `components`.
    fn new(device: &Device, edges: &[Edge], cells: usize, components: usize) -> Result<Self> {
        let mut indices = fallible::with_capacity(cells)?;
        for edge in edges {
            edge.cells.owned.list(&mut indices);
        }
        let owned = indices.len();
        for edge in edges {
            edge.cells.ghosts.list(&mut indices);
        }
        // An accumulation receives the neighbours' ghosts in the packed places of the owned cells. A cell takes its ghosts in
        // the order of the edges. A stable sort would allocate.
        let mut ghosts = fallible::collect(0..owned)?;
        ghosts.sort_unstable_by_key(|&place| (indices[place], place));
        let mut owners = Vec::new();
        let mut starts = vec![0];
        for of_one_cell in ghosts.chunk_by(|&one, &other| indices[one] == indices[other]) {
            let end = starts[owners.len()] + of_one_cell.len();
            fallible::push(&mut starts, end)?;
            fallible::push(&mut owners, indices[of_one_cell[0]] * components)?;
        }

        let mut all: Vec<usize> =
            fallible::with_capacity(indices.len() + owners.len() + starts.len() + ghosts.len())?;
        let mut append = |list: Vec<usize>| {
            let start = all.len();
            all.extend(list);
            start..all.len()
        };
        let cells = append(indices);
        let owners = append(owners);
        let starts = append(starts);
        let ghosts = append(ghosts);
        let memory = Allocation::new(device, size_of_val(&all[..]))?;
        let stream = device.new_stream()?;
        // SAFETY: both sides have room for the lists, and the stream has drained, or died, before they are freed.
        let enqueued = unsafe {
            stream.copy(Direction::Up, all.as_ptr().cast(), memory.as_ptr(), memory.size())
        };
        enqueued.and(stream.synchronize())?;
        Ok(Self { memory, cells, owners, starts, ghosts })
    }

    fn address(&self, list: &Range<usize>) -> *const usize {
        self.memory.as_ptr().cast::<usize>().wrapping_add(list.start)
    }
}

/// As many of an exchange's fields as one kernel takes.
struct FieldBatch {
    fields: Fields,
    /// The bytes of the earlier batches' fields in a packed cell.
    offset: usize,
}

/// The batches of so many fields, whose cells have that `size`.
fn batches(
    count: usize,
    size: usize,
    address_of: impl Fn(usize) -> *mut u8,
) -> impl Iterator<Item = FieldBatch> {
    (0..count).step_by(Fields::MAX).map(move |first| {
        let in_batch = Fields::MAX.min(count - first);
        let addresses =
            from_fn(|at| if at < in_batch { address_of(first + at) } else { null_mut() });
        let fields =
            Fields { addresses, count: in_batch as u32, stride: count as u32, size: size as u32 };
        FieldBatch { fields, offset: first * size }
    })
}

/// What packed memory has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Room {
    /// The bytes of an element.
    pub element_size: usize,
    /// The most elements to a cell.
    pub elements: usize,
    /// The numbers in an element, as an accumulation sees it.
    pub components: usize,
}

/// The memory in which one halo's cells are packed.
#[derive(Debug)]
pub(super) struct PackedCells {
    device: Device,
    pub room: Room,
    /// The number of owned cells, which come first, and of all cells.
    owned_cells: usize,
    all_cells: usize,
    lists: IndexLists,
    on_device: Allocation,
    /// A copy in pinned memory, which is made if the cells travel through the host.
    on_host: OnceLock<Pinned>,
}

impl PackedCells {
    pub fn new(device: &Device, edges: &[Edge], room: Room) -> Result<Self> {
        let owned_cells: usize = edges.iter().map(|edge| edge.cells.owned.len()).sum();
        let ghost_cells: usize = edges.iter().map(|edge| edge.cells.ghosts.len()).sum();
        let all_cells = owned_cells + ghost_cells;
        Ok(Self {
            device: device.clone(),
            room,
            owned_cells,
            all_cells,
            lists: IndexLists::new(device, edges, all_cells, room.components)?,
            on_device: Allocation::new(device, all_cells * room.element_size * room.elements)?,
            on_host: OnceLock::new(),
        })
    }

    /// Where the cells of one `kind` lie among the packed ones.
    pub fn cells_of(&self, kind: CellKind) -> Range<usize> {
        match kind {
            CellKind::Owned => 0..self.owned_cells,
            CellKind::Ghosts => self.owned_cells..self.all_cells,
        }
    }

    /// Where cell `index` is packed on the device, in an exchange of so many `fields`.
    pub fn address(&self, index: usize, fields: usize) -> *mut u8 {
        self.on_device.as_ptr().wrapping_add(index * fields * self.room.element_size)
    }

    /// The face of some packed `cells`, at its place on the device in an exchange of so many `fields`.
    pub fn face(&self, cells: Range<usize>, fields: usize) -> Face {
        let packed = self.address(cells.start, fields);
        Face { first: cells.start, cells: cells.len(), packed, meetings: null() }
    }

    /// Where all cells are packed on the host.
    pub fn host_address(&self) -> Result<*mut u8> {
        if let Some(memory) = self.on_host.get() {
            return Ok(memory.as_ptr());
        }
        let memory = Pinned::new(&self.device, self.on_device.size())?;
        Ok(self.on_host.get_or_init(|| memory).as_ptr())
    }

    /// Enqueues the copies between some `faces` of the fields, and the places where those say that they are packed.
    ///
    /// # Safety
    /// The fields have the edges' cells, and the faces' places have room for theirs. All of that stays valid, and free of
    /// conflicting access, until the work is over. The stream is live.
    pub unsafe fn copy_faces(
        &self,
        fields: &[*mut u8],
        faces: impl Iterator<Item = Face> + Clone,
        way: FaceCopy,
        launch: Launch,
    ) -> Result<()> {
        let indices = self.lists.address(&self.lists.cells);
        for FieldBatch { fields, offset } in
            batches(fields.len(), self.room.element_size, |field| fields[field])
        {
            let faces =
                faces.clone().map(|face| Face { packed: face.packed.wrapping_add(offset), ..face });
            // SAFETY: the caller keeps the fields, the places and the stream, and these indices are of the edges' cells.
            unsafe { self.launch_faces(fields, indices, faces, way, launch) }?;
        }
        Ok(())
    }

    /// Does what [`copy_faces`](Self::copy_faces) does, for the `fields` of a mixed exchange. Each face is that of one edge.
    ///
    /// # Safety
    /// The fields have the edges' cells, and the faces' places have room for theirs. All of that stays valid, and free of
    /// conflicting access, until the work is over. The stream is live.
    pub unsafe fn copy_mixed_faces(
        &self,
        fields: &[SizedField],
        faces: impl Iterator<Item = Face> + Clone,
        way: FaceCopy,
        launch: Launch,
    ) -> Result<()> {
        let indices = self.lists.address(&self.lists.cells);
        // The bytes of a cell in the earlier runs of fields.
        let mut before = 0;
        for run in fields.chunk_by(|one, next| one.cell_size == next.cell_size) {
            let size = run[0].cell_size;
            for FieldBatch { fields, offset } in
                batches(run.len(), size, |field| run[field].address)
            {
                let faces = faces.clone().map(|face| Face {
                    packed: face.packed.wrapping_add(face.cells * before + offset),
                    ..face
                });
                // SAFETY: the caller keeps the fields, the places and the stream, and these indices are of the edges' cells.
                unsafe { self.launch_faces(fields, indices, faces, way, launch) }?;
            }
            before += run.len() * size;
        }
        Ok(())
    }

    /// Enqueues the copies between `runs` of the elements that are packed here, and other places. Each run is a face of
    /// this memory, taken as a single field.
    ///
    /// # Safety
    /// The runs lie in this memory, and their places have room for them. Both stay valid, and free of conflicting access,
    /// until the work is over. The stream is live.
    pub unsafe fn copy_runs(
        &self,
        runs: impl Iterator<Item = Face>,
        way: FaceCopy,
        launch: Launch,
    ) -> Result<()> {
        let batch = batches(1, self.room.element_size, |_| self.on_device.as_ptr())
            .next()
            .expect("there is one field");
        // SAFETY: the caller keeps the places and the stream, and with no indices the runs are taken as they lie.
        unsafe { self.launch_faces(batch.fields, null(), runs, way, launch) }
    }

    /// # Safety
    /// The `indices` of the faces' cells lie in the fields, and the faces' places have room for them. All of that stays
    /// valid, and free of conflicting access, until the work is over. The stream is live.
    unsafe fn launch_faces(
        &self,
        fields: Fields,
        indices: *const usize,
        faces: impl Iterator<Item = Face>,
        way: FaceCopy,
        launch: Launch,
    ) -> Result<()> {
        let mut faces = faces.filter(|face| face.cells > 0).peekable();
        while faces.peek().is_some() {
            let batch = Faces {
                guard: launch.guard,
                fields,
                indices,
                half: launch.outbox_size,
                packs: way == FaceCopy::Pack,
                faces: from_fn(|_| faces.next().unwrap_or_default()),
            };
            // SAFETY: the caller keeps the stream, and all the memory that the kernel uses.
            unsafe { self.device.driver().launch(Kernel::Faces(&batch), launch.stream) }?;
        }
        Ok(())
    }

    /// Enqueues the fold of the neighbours' ghosts, which have been packed here, into the owned cells.
    ///
    /// The kernel takes each component of each field for a field, whose cells lie as far apart as the list of owners says.
    ///
    /// # Safety
    /// The fields have the edges' cells, and there is room here for so many. Each cell has the room's number of components, of
    /// the reduction's type. The fields and this memory stay valid, and free of conflicting access,
    /// until the work is over. The stream is live.
    pub unsafe fn accumulate(
        &self,
        fields: &[*mut u8],
        reduction: Reduction,
        launch: Launch,
    ) -> Result<()> {
        if self.owned_cells == 0 {
            return Ok(());
        }
        let lists = &self.lists;
        let components = self.room.components;
        let size = self.room.element_size / components;
        let address_of = |at: usize| fields[at / components].wrapping_add(at % components * size);
        for FieldBatch { fields, offset } in batches(fields.len() * components, size, address_of) {
            let accumulation = Accumulation {
                guard: launch.guard,
                fields,
                owners: lists.address(&lists.owners),
                starts: lists.address(&lists.starts),
                ghosts: lists.address(&lists.ghosts),
                packed: self.on_device.as_ptr().wrapping_add(offset),
                count: lists.owners.len(),
                element: reduction.element() as u32,
                op: reduction.op() as u32,
            };
            // SAFETY: the caller keeps the fields, this memory and the stream, and the lists are of the edges' cells.
            unsafe {
                self.device.driver().launch(Kernel::Accumulation(&accumulation), launch.stream)
            }?;
        }
        Ok(())
    }

    /// Enqueues the copy of one `kind` of packed cell down to the host, or up from it.
    ///
    /// # Safety
    /// There is room for so many `fields`. This memory stays valid, and those cells free of conflicting access on both
    /// sides, until the copy is over. The stream is live.
    pub unsafe fn copy_with_host(
        &self,
        direction: Direction,
        kind: CellKind,
        fields: usize,
        stream: RawStream,
    ) -> Result<()> {
        let cells = self.cells_of(kind);
        let cell_size = fields * self.room.element_size;
        let on_device = self.address(cells.start, fields);
        let on_host = self.host_address()?.wrapping_add(cells.start * cell_size);
        if cells.is_empty() || cell_size == 0 {
            return Ok(());
        }
        let (src, dst) =
            if direction == Direction::Down { (on_device, on_host) } else { (on_host, on_device) };
        // SAFETY: the caller keeps this memory and the stream, and both sides have room for the cells.
        unsafe { self.device.driver().copy(direction, src, dst, cells.len() * cell_size, stream) }
    }
}
