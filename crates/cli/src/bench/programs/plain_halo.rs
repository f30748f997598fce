//! The exchange of a 3-D block's six faces over plain MPI, in each of the ways that programs use.
//!
//! Return codes are not read, because an error on `MPI_COMM_WORLD` ends the job.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr;

use mpi::ffi::{
    self, MPI_Datatype, MPI_Request, RSMPI_COMM_WORLD as WORLD, RSMPI_DOUBLE as DOUBLE,
};

/// A way to exchange the faces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// Loops pack the faces into buffers, and unpack them from others.
    Packed,
    /// The faces are packed, and the requests are persistent.
    Persistent,
    /// The faces are packed, but along the slowest axis whole planes go from field to field.
    Planes,
    /// The faces are packed, and two go in one message if one rank is both neighbours on an axis.
    Merged,
    /// The faces go from field to field, as subarray types.
    Types,
}

pub const WAYS: [Way; 5] = [Way::Packed, Way::Persistent, Way::Planes, Way::Merged, Way::Types];

pub const FACES: usize = 6;

/// One of a block's faces. They are numbered from the slowest axis on, the low face before the high.
#[derive(Clone, Copy, PartialEq)]
pub struct Face(pub usize);

impl Face {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..FACES).map(Self)
    }

    pub fn axis(self) -> usize {
        self.0 / 2
    }

    pub fn is_low(self) -> bool {
        self.0.is_multiple_of(2)
    }

    pub fn opposite(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// The cells on one side of a face.
#[derive(Clone, Copy)]
pub enum Layer {
    /// The owned cells just inside the face, which are sent.
    Owned,
    /// The ghosts beyond the face, which are received.
    Ghosts,
}

/// The shape of a field in C order: a block of owned cells, inside a border of ghosts.
#[derive(Clone, Copy)]
pub struct Block {
    pub owned: [usize; 3],
    /// The thickness of the border.
    pub width: usize,
}

/// A box of a field's cells, given by a range along each axis.
pub type Region = [Range<usize>; 3];

impl Block {
    /// Returns the number of cells along each axis, ghosts included.
    pub fn shape(self) -> [usize; 3] {
        self.owned.map(|cells| cells + 2 * self.width)
    }

    pub fn region(self, face: Face, layer: Layer) -> Region {
        let width = self.width;
        let owned = self.owned[face.axis()];
        let start = match layer {
            Layer::Ghosts if face.is_low() => 0,
            Layer::Owned if face.is_low() => width,
            Layer::Owned => owned,
            Layer::Ghosts => owned + width,
        };
        let mut region = self.owned.map(|cells| width..width + cells);
        region[face.axis()] = start..start + width;
        region
    }

    /// Calls `visit` for each *run* of a `region`, which is a row of cells that lie next to each
    /// other. It passes the run's place in the field, and its place when the region is packed.
    #[inline(always)]
    pub fn for_each_run(self, region: &Region, mut visit: impl FnMut(Range<usize>, Range<usize>)) {
        let [planes, rows, cells] = region;
        let [_, height, length] = self.shape();
        let mut packed = 0;
        for plane in planes.clone() {
            let starts = rows.clone().map(|row| (plane * height + row) * length + cells.start);
            let mut run = |start: usize, len: usize| {
                visit(start..start + len, packed..packed + len);
                packed += len;
            };
            // A constant length makes a copy one load and one store.
            match cells.len() {
                1 => {
                    for start in starts {
                        run(start, 1);
                    }
                }
                2 => {
                    for start in starts {
                        run(start, 2);
                    }
                }
                len => {
                    for start in starts {
                        run(start, len);
                    }
                }
            }
        }
    }
}

/// This rank's end of the message of one face.
struct End {
    peer: c_int,
    /// The face as its sender sees it, whose number is the message's tag.
    sent_face: Face,
    region: Region,
    /// The cells are packed at this address.
    packed: *mut f64,
    /// The number of cells.
    len: usize,
    subarray: MPI_Datatype,
}

impl End {
    fn tag(&self) -> c_int {
        self.sent_face.0 as c_int
    }

    fn is_packed(&self, way: Way) -> bool {
        match way {
            Way::Packed | Way::Persistent | Way::Merged => true,
            Way::Planes => self.sent_face.axis() > 0,
            Way::Types => false,
        }
    }
}

/// The buffer of one of MPI's calls.
struct Operand {
    address: *mut c_void,
    count: c_int,
    datatype: MPI_Datatype,
}

impl Operand {
    fn doubles(address: *mut f64, len: usize) -> Self {
        // SAFETY: MPI's constants never change.
        let datatype = unsafe { DOUBLE };
        Self { address: address.cast(), count: len as c_int, datatype }
    }
}

/// All of a rank's sends, or all of its receives, in order of tag.
struct Ends {
    list: Vec<End>,
    /// The ends' packed cells follow each other in this buffer.
    _buffer: Vec<f64>,
}

impl Ends {
    /// # Safety
    /// MPI must be running.
    unsafe fn new(block: Block, neighbours: [Option<usize>; FACES], layer: Layer) -> Self {
        let mut list = Vec::new();
        for sent_face in Face::all() {
            let face = match layer {
                Layer::Owned => sent_face,
                Layer::Ghosts => sent_face.opposite(),
            };
            let Some(peer) = neighbours[face.0] else { continue };
            let region = block.region(face, layer);
            let len = region.iter().map(Range::len).product();
            // SAFETY: the caller vouches that MPI is running.
            let subarray = unsafe { subarray_type(block, &region) };
            let packed = ptr::null_mut();
            list.push(End { peer: peer as c_int, sent_face, region, packed, len, subarray });
        }
        let mut buffer = vec![0.0; list.iter().map(|end| end.len).sum()];
        let mut next = buffer.as_mut_ptr();
        for end in &mut list {
            end.packed = next;
            next = next.wrapping_add(end.len);
        }
        Self { list, _buffer: buffer }
    }

    /// Returns the buffer of the call for `end`, given the address of the `field`. If two ends are
    /// merged, the second makes the call for both, and the first has none.
    #[inline]
    fn operand(&self, end: &End, way: Way, block: Block, field: *mut f64) -> Option<Operand> {
        let is_twin =
            |other: &&End| other.peer == end.peer && other.sent_face == end.sent_face.opposite();
        if way == Way::Merged
            && let Some(twin) = self.list.iter().find(is_twin)
        {
            if end.sent_face.is_low() {
                return None;
            }
            return Some(Operand::doubles(twin.packed, 2 * end.len));
        }
        if end.is_packed(way) {
            return Some(Operand::doubles(end.packed, end.len));
        }
        if way == Way::Types {
            return Some(Operand { address: field.cast(), count: 1, datatype: end.subarray });
        }
        let [_, height, length] = block.shape();
        let [planes, ..] = &end.region;
        let first = field.wrapping_add(planes.start * height * length);
        Some(Operand::doubles(first, planes.len() * height * length))
    }
}

/// Returns a committed type for a `region` of the field, which the caller frees.
///
/// # Safety
/// MPI must be running.
unsafe fn subarray_type(block: Block, region: &Region) -> MPI_Datatype {
    let shape = block.shape().map(|cells| cells as c_int);
    let lens = region.each_ref().map(|cells| cells.len() as c_int);
    let starts = region.each_ref().map(|cells| cells.start as c_int);
    // SAFETY: the caller vouches that MPI is running. The lists have an entry for each axis, and
    // the handle can be written.
    unsafe {
        let mut subarray = DOUBLE;
        ffi::MPI_Type_create_subarray(
            shape.len() as c_int,
            shape.as_ptr(),
            lens.as_ptr(),
            starts.as_ptr(),
            ffi::MPI_ORDER_C as c_int,
            DOUBLE,
            &mut subarray,
        );
        ffi::MPI_Type_commit(&mut subarray);
        subarray
    }
}

pub struct PlainHalo {
    block: Block,
    receives: Ends,
    sends: Ends,
    /// The requests of the receives, and then those of the sends.
    requests: Vec<MPI_Request>,
    /// The persistent requests, in the same order.
    persistent: Vec<MPI_Request>,
}

impl PlainHalo {
    /// `neighbours` has the rank beyond each face, if there is one.
    ///
    /// # Safety
    /// MPI must run for as long as the halo lives, and each neighbour's face must have the size of
    /// the one that it touches.
    pub unsafe fn new(block: Block, neighbours: [Option<usize>; FACES]) -> Self {
        // SAFETY: the caller vouches that MPI is running.
        let receives = unsafe { Ends::new(block, neighbours, Layer::Ghosts) };
        // SAFETY: the caller vouches that MPI is running.
        let sends = unsafe { Ends::new(block, neighbours, Layer::Owned) };
        // SAFETY: MPI's constants never change.
        let null = unsafe { ffi::RSMPI_REQUEST_NULL };
        let requests = vec![null; receives.list.len() + sends.list.len()];
        let mut persistent = requests.clone();
        let (of_receives, of_sends) = persistent.split_at_mut(receives.list.len());
        for (end, request) in receives.list.iter().zip(of_receives) {
            let Operand { address, count, datatype } = Operand::doubles(end.packed, end.len);
            // SAFETY: the buffer is kept, and never resized, until the request is freed.
            unsafe {
                ffi::MPI_Recv_init(address, count, datatype, end.peer, end.tag(), WORLD, request)
            };
        }
        for (end, request) in sends.list.iter().zip(of_sends) {
            let Operand { address, count, datatype } = Operand::doubles(end.packed, end.len);
            // SAFETY: the buffer is kept, and never resized, until the request is freed.
            unsafe {
                ffi::MPI_Send_init(address, count, datatype, end.peer, end.tag(), WORLD, request)
            };
        }
        Self { block, receives, sends, requests, persistent }
    }

    /// Fills the ghosts of `field`. All ranks must use the same `way`.
    pub fn exchange(&mut self, field: &mut [f64], way: Way) {
        assert_eq!(field.len(), self.block.shape().iter().product::<usize>());
        let field = field.as_mut_ptr();
        // SAFETY: the field has the block's shape, and is borrowed until the exchange is finished.
        unsafe {
            self.start(field, way);
            self.finish(field, way);
        }
    }

    /// Starts an exchange. All ranks must use the same `way`.
    ///
    /// # Safety
    /// `field` has the block's shape, and the halo's next call is [`finish`](Self::finish). If the way packs all faces, the
    /// field is only read, and only here. With any other way it is lent until that call.
    #[inline]
    pub unsafe fn start(&mut self, field: *mut f64, way: Way) {
        let Self { block, ref receives, ref sends, .. } = *self;
        let requests =
            if way == Way::Persistent { &mut self.persistent } else { &mut self.requests };
        let (of_receives, of_sends) = requests.split_at_mut(receives.list.len());

        for (end, request) in receives.list.iter().zip(of_receives) {
            if way == Way::Persistent {
                // SAFETY: the request is persistent, and its last transfer has ended.
                unsafe { ffi::MPI_Start(request) };
            } else if let Some(operand) = receives.operand(end, way, block, field) {
                let Operand { address, count, datatype } = operand;
                // SAFETY: the operand lies in the buffer or in the field's ghosts, apart from all
                // that is sent, and is not touched until the wait in `finish`.
                unsafe {
                    ffi::MPI_Irecv(address, count, datatype, end.peer, end.tag(), WORLD, request)
                };
            }
        }
        for (end, request) in sends.list.iter().zip(of_sends) {
            if end.is_packed(way) {
                let packed = end.packed;
                // SAFETY: each run lies in the field, and its place in this end's part of the buffer.
                block.for_each_run(&end.region, |run, place| unsafe {
                    field.add(run.start).copy_to_nonoverlapping(packed.add(place.start), run.len());
                });
            }
            if way == Way::Persistent {
                // SAFETY: the request is persistent, and its last transfer has ended.
                unsafe { ffi::MPI_Start(request) };
            } else if let Some(operand) = sends.operand(end, way, block, field) {
                let Operand { address, count, datatype } = operand;
                // SAFETY: the operand lies in the buffer or in the field, and is not written until
                // the wait in `finish`.
                unsafe {
                    ffi::MPI_Isend(address, count, datatype, end.peer, end.tag(), WORLD, request)
                };
            }
        }
    }

    /// Waits for the exchange that has been started, and unpacks the packed faces into the ghosts of `field`.
    ///
    /// # Safety
    /// `field` has the block's shape and can be written, and `way` is that of the start.
    #[inline]
    pub unsafe fn finish(&mut self, field: *mut f64, way: Way) {
        let Self { block, ref receives, .. } = *self;
        let requests =
            if way == Way::Persistent { &mut self.persistent } else { &mut self.requests };
        let count = requests.len() as c_int;
        // SAFETY: the list has that many requests, each of them started or null.
        unsafe { ffi::MPI_Waitall(count, requests.as_mut_ptr(), ffi::RSMPI_STATUSES_IGNORE) };

        for end in receives.list.iter().filter(|end| end.is_packed(way)) {
            let packed = end.packed;
            // SAFETY: each run lies in the field, and its place in this end's part of the buffer.
            // Every transfer has ended.
            block.for_each_run(&end.region, |run, place| unsafe {
                field.add(run.start).copy_from_nonoverlapping(packed.add(place.start), run.len());
            });
        }
    }
}

impl Drop for PlainHalo {
    fn drop(&mut self) {
        for request in &mut self.persistent {
            // SAFETY: MPI runs for as long as the halo lives, and no transfer is under way.
            unsafe { ffi::MPI_Request_free(request) };
        }
        for end in self.receives.list.iter_mut().chain(&mut self.sends.list) {
            // SAFETY: MPI runs for as long as the halo lives, and the type is not used again.
            unsafe { ffi::MPI_Type_free(&mut end.subarray) };
        }
    }
}
