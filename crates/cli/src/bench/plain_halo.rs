//! The exchange of a 3-D block's six faces over plain MPI, in each of the ways that programs use.
//!
//! Return codes are not read, because an error on `MPI_COMM_WORLD` ends the job.

use std::array::from_fn;
use std::ffi::c_int;
use std::ops::Range;

use mpi::ffi::{
    self, MPI_Datatype, MPI_Request, RSMPI_COMM_WORLD as WORLD, RSMPI_DOUBLE as DOUBLE,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// Through buffers that loops pack and unpack.
    Packed,
    /// The same, with persistent requests.
    Persistent,
    /// The same as packed, but along the slowest axis whole planes go from field to field.
    Planes,
    /// The same as packed, but in one message where both neighbours along an axis are one rank.
    Merged,
    /// From field to field, with subarray types.
    Types,
}

pub const WAYS: [Way; 5] = [Way::Packed, Way::Persistent, Way::Planes, Way::Merged, Way::Types];

/// A field in C order: a block of owned cells, inside a border of ghosts.
#[derive(Clone, Copy)]
pub struct Block {
    pub owned: [usize; 3],
    pub width: usize,
}

pub type Region = [Range<usize>; 3];

impl Block {
    pub fn shape(self) -> [usize; 3] {
        self.owned.map(|cells| cells + 2 * self.width)
    }

    /// The owned cells at a `face`, or the ghosts beyond it. Faces count the low and the high one of each axis.
    pub fn region(self, face: usize, ghosts: bool) -> Region {
        let starts = [[self.width, 0], [self.owned[face / 2], self.owned[face / 2] + self.width]];
        let start = starts[face % 2][usize::from(ghosts)];
        from_fn(|axis| {
            if axis == face / 2 {
                start..start + self.width
            } else {
                self.width..self.width + self.owned[axis]
            }
        })
    }

    /// Calls `visit` with the place of each of a `region`'s runs in the field, and with its place when packed.
    #[inline(always)]
    pub fn runs(
        self,
        [planes, rows, cells]: &Region,
        mut visit: impl FnMut(Range<usize>, Range<usize>),
    ) {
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
                1 => starts.for_each(|start| run(start, 1)),
                2 => starts.for_each(|start| run(start, 2)),
                len => starts.for_each(|start| run(start, len)),
            }
        }
    }
}

/// One end of a face's message.
struct End {
    peer: c_int,
    tag: c_int,
    region: Region,
    /// Where its cells are packed, and how many they are.
    packed: *mut f64,
    len: usize,
    subarray: MPI_Datatype,
}

pub struct PlainHalo {
    block: Block,
    /// Behind the ends, whose faces follow each other in order of tag.
    _buffers: [Vec<f64>; 2],
    receives: Vec<End>,
    sends: Vec<End>,
    /// For the receives, and then the sends.
    requests: Vec<MPI_Request>,
    persistent: Vec<MPI_Request>,
}

impl PlainHalo {
    /// # Safety
    /// MPI runs for as long as it lives, and the neighbour at each face has a face of the same size.
    pub unsafe fn new(block: Block, neighbours: [Option<usize>; 6]) -> Self {
        let ends = |ghosts: bool| {
            let end = |face: usize| {
                let peer = neighbours[face]? as c_int;
                let region = block.region(face, ghosts);
                let [shape, lens, starts] = [
                    block.shape(),
                    region.clone().map(|cells| cells.len()),
                    region.clone().map(|cells| cells.start),
                ]
                .map(|list| list.map(|number| number as c_int));
                // SAFETY: MPI is running, the lists have three entries, and the handle can be written.
                let subarray = unsafe {
                    let mut subarray = DOUBLE;
                    let order = ffi::MPI_ORDER_C as c_int;
                    ffi::MPI_Type_create_subarray(
                        3,
                        shape.as_ptr(),
                        lens.as_ptr(),
                        starts.as_ptr(),
                        order,
                        DOUBLE,
                        &mut subarray,
                    );
                    ffi::MPI_Type_commit(&mut subarray);
                    subarray
                };
                let len = region.iter().map(Range::len).product();
                let tag = (face ^ usize::from(ghosts)) as c_int;
                Some(End { peer, tag, region, packed: std::ptr::null_mut(), len, subarray })
            };
            let mut ends =
                Vec::from_iter((0..6).map(|tag| tag ^ usize::from(ghosts)).filter_map(end));
            let mut buffer = vec![0.0; ends.iter().map(|end| end.len).sum()];
            ends.iter_mut().fold(buffer.as_mut_ptr(), |packed, end| {
                end.packed = packed;
                packed.wrapping_add(end.len)
            });
            (ends, buffer)
        };
        let [(receives, received), (sends, sent)] = [true, false].map(ends);
        // SAFETY: the buffers are kept, and never resized, until the requests are freed.
        let (requests, persistent) = unsafe {
            let requests = vec![ffi::RSMPI_REQUEST_NULL; 2 * sends.len()];
            let mut persistent = requests.clone();
            for (index, (end, request)) in
                receives.iter().chain(&sends).zip(&mut persistent).enumerate()
            {
                let address = end.packed.cast();
                let count = end.len as c_int;
                match index < requests.len() / 2 {
                    true => ffi::MPI_Recv_init(
                        address, count, DOUBLE, end.peer, end.tag, WORLD, request,
                    ),
                    false => ffi::MPI_Send_init(
                        address, count, DOUBLE, end.peer, end.tag, WORLD, request,
                    ),
                };
            }
            (requests, persistent)
        };
        Self { block, _buffers: [received, sent], receives, sends, requests, persistent }
    }

    /// All ranks use the same `way`.
    pub fn exchange(&mut self, field: &mut [f64], way: Way) {
        let block = self.block;
        let [planes, height, length] = self.block.shape();
        assert_eq!(field.len(), planes * height * length);
        let first = field.as_mut_ptr();
        let faces = self.sends.len();
        let is_packed = |end: &End| way != Way::Types && !(way == Way::Planes && end.tag < 2);
        // SAFETY: MPI's constants never change.
        let double = unsafe { DOUBLE };
        // Where two ends are merged, the second makes the call for both.
        let operands = |ends: &[End], index: usize| {
            let end = &ends[index];
            let joins = |other: &&End| {
                way == Way::Merged
                    && other.peer == ends[index].peer
                    && other.tag == ends[index].tag ^ 1
            };
            let (address, count, datatype) = match ends.iter().find(joins) {
                Some(other) if other.tag > end.tag => return None,
                Some(other) => (other.packed, 2 * end.len, double),
                None if is_packed(end) => (end.packed, end.len, double),
                None if way == Way::Types => (first, 1, end.subarray),
                None => (
                    first.wrapping_add(end.region[0].start * height * length),
                    block.width * height * length,
                    double,
                ),
            };
            Some((address.cast(), count as c_int, datatype))
        };
        let requests =
            if way == Way::Persistent { &mut self.persistent } else { &mut self.requests };
        // SAFETY: all runs and operands lie in the field or a buffer. What is received in place lies apart from all that
        // is sent, and nothing is unpacked until every transfer has ended.
        unsafe {
            for (index, (end, request)) in self.receives.iter().zip(&mut *requests).enumerate() {
                match operands(&self.receives, index) {
                    _ if way == Way::Persistent => _ = ffi::MPI_Start(request),
                    Some((dst, count, datatype)) => {
                        _ = ffi::MPI_Irecv(dst, count, datatype, end.peer, end.tag, WORLD, request)
                    }
                    None => {}
                }
            }
            for (index, (end, request)) in self.sends.iter().zip(&mut requests[faces..]).enumerate()
            {
                if is_packed(end) {
                    let packed = end.packed;
                    block.runs(&end.region, |run, place| {
                        first
                            .add(run.start)
                            .copy_to_nonoverlapping(packed.add(place.start), run.len())
                    });
                }
                match operands(&self.sends, index) {
                    _ if way == Way::Persistent => _ = ffi::MPI_Start(request),
                    Some((src, count, datatype)) => {
                        _ = ffi::MPI_Isend(src, count, datatype, end.peer, end.tag, WORLD, request)
                    }
                    None => {}
                }
            }
            ffi::MPI_Waitall(2 * faces as c_int, requests.as_mut_ptr(), ffi::RSMPI_STATUSES_IGNORE);
            for End { region, packed, .. } in self.receives.iter().filter(|end| is_packed(end)) {
                let packed = *packed;
                block.runs(region, |run, place| {
                    first
                        .add(run.start)
                        .copy_from_nonoverlapping(packed.add(place.start), run.len())
                });
            }
        }
    }
}

impl Drop for PlainHalo {
    fn drop(&mut self) {
        // SAFETY: MPI is still running, and nothing is under way.
        unsafe {
            self.persistent.iter_mut().for_each(|request| _ = ffi::MPI_Request_free(request));
            self.receives
                .iter_mut()
                .chain(&mut self.sends)
                .for_each(|end| _ = ffi::MPI_Type_free(&mut end.subarray));
        }
    }
}
