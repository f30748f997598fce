//! A *mirror* is a device buffer's stand-in on the host.
//!
//! Its data lie as far apart as the buffer's, so that MPI is handed another address and nothing else: the
//! counts, types, operators and statuses stay the program's. Only the data are copied back, since a
//! kernel or another receive may be writing the gaps.
//!
//! Addresses are signed integers here, since a type may reach below its buffer's address.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Mutex;

use allcomm_device::driver::{Direction, RowsOnHost};
use allcomm_device::{Device, PinnedArray, Stream};
use allcomm_shm::Segment;
use allcomm_types::{Result, lock};

use crate::datatypes::Measure;
use crate::memory;
use crate::type_map::{RowsAt, TypeMap};
use crate::uses::Used;

/// As a number of a block's bytes, this stands for all of them.
pub const ALL_BYTES: usize = usize::MAX;

/// A mirror that is longer than this, and [mostly gaps](SPARSE_RATIO), is not pinned. Only the pages that
/// hold data then cost memory.
const SPARSE_FROM: usize = 16 << 20;

/// A mirror is mostly gaps if it is more than this many times as long as its data.
const SPARSE_RATIO: usize = 4;

/// A copy takes about as long to start as to move this many bytes. So gaps are downloaded too if they
/// are shorter on average.
const WORTH_A_COPY: usize = 32 << 10;

/// An address in a mirror has the alignment of that in its buffer, up to this many bytes.
const KEPT_ALIGNMENT: isize = 64;

/// Where the data of one block are.
struct MappedBlock {
    address: isize,
    map: TypeMap,
}

pub struct Mirror {
    blocks: Vec<MappedBlock>,
    /// The distance from an address in the buffer to that in the mirror.
    shift: isize,
    /// The addresses in the buffer from the first byte of data to the last.
    span: Range<isize>,
    /// The buffer is `MPI_BOTTOM`, so each run may be somewhere else.
    is_scattered: bool,
    /// Uploads go on this stream, so they don't wait for kernels that the program has launched since its call.
    stream: Stream,
    _memory: HostMemory,
}

impl Mirror {
    /// Makes an empty mirror of the blocks that are `used`. Returns `None` if they are empty or on the
    /// host, or if MPI will refuse them.
    ///
    /// # Safety
    /// The buffer's lists have an entry for each of those blocks, and its types are null or live.
    pub unsafe fn new(used: Used) -> Result<Option<Self>> {
        let Used { buffer, blocks: count } = used;
        if count == 0 || !memory::may_be_on_gpu(buffer.address) {
            return Ok(None);
        }
        let mut blocks = Vec::with_capacity(count);
        // SAFETY: the caller vouches for the lists, and that the types are null or live.
        for block in unsafe { buffer.blocks(count, |datatype| Measure::of(datatype)) } {
            let Some(block) = block else { return Ok(None) };
            let address = block.address.expose_provenance() as isize;
            blocks.push(MappedBlock { address, map: block.type_map() });
        }
        let is_scattered = buffer.address.is_null();
        let gpu = if is_scattered {
            all_rows(&blocks).flat_map(RowsAt::starts).find_map(gpu_at)
        } else {
            memory::gpu_of(buffer.address)
        };
        let Some(gpu) = gpu else { return Ok(None) };
        let Some(span) = span_of(&blocks) else { return Ok(None) };

        let stream = stream_on(gpu)?;
        let start = span.start - span.start.rem_euclid(KEPT_ALIGNMENT);
        let data = all_rows(&blocks).map(|piece| piece.rows.bytes * piece.rows.count).sum();
        let memory = HostMemory::new(stream.device(), span.end.abs_diff(start), data)?;
        let shift = memory.address - start;
        Ok(Some(Self { blocks, shift, span, is_scattered, stream, _memory: memory }))
    }

    /// Returns the address in the mirror that stands for the buffer's `address`.
    pub fn translate(&self, address: *mut c_void) -> *mut c_void {
        pointer((address.addr() as isize).wrapping_add(self.shift)).cast()
    }

    /// Waits for the default stream, where the program's kernels may be using the buffer.
    pub fn await_kernels(&self) -> Result<()> {
        self.stream.device().default_stream().synchronize()
    }

    /// Waits for the default stream, and then downloads the data.
    ///
    /// # Safety
    /// The program has lent MPI the buffer, and MPI is not using the mirror.
    pub unsafe fn download(&self) -> Result<()> {
        let stream = self.stream.device().default_stream();
        let first = self.span.start;
        let len = self.span.len();
        let copies = all_rows(&self.blocks).count();
        if !self.is_scattered && copies > 1 && len / copies < WORTH_A_COPY {
            let mirrored = pointer(first + self.shift);
            // SAFETY: the caller's mirror is idle, and is as long as the span. The driver refuses a span
            // that is not all in one allocation, and the stream has drained by the end.
            let whole = unsafe { stream.copy(Direction::Down, pointer(first), mirrored, len) };
            if whole.is_ok() {
                return stream.synchronize();
            }
        }
        // SAFETY: the caller vouches that the buffer can be read, and that the mirror is idle.
        unsafe { self.copy(Direction::Down, |_| ALL_BYTES, &stream) }
    }

    /// Gives the program the first `filled(i)` bytes of each block `i`.
    ///
    /// # Safety
    /// The program has lent MPI the buffer to write, and MPI has done with the mirror.
    pub unsafe fn upload(&self, filled: impl Fn(usize) -> usize) -> Result<()> {
        // SAFETY: the caller vouches that the buffer can be written, and that the mirror is idle.
        unsafe { self.copy(Direction::Up, filled, &self.stream) }
    }

    /// Copies the first `bytes(i)` of each block `i`, and waits for that.
    ///
    /// # Safety
    /// The buffer can be copied in that `direction`, and nothing else is using the mirror.
    unsafe fn copy(
        &self,
        direction: Direction,
        bytes: impl Fn(usize) -> usize,
        stream: &Stream,
    ) -> Result<()> {
        let enqueued = first_rows(&self.blocks, bytes)
            // SAFETY: the caller vouches for the buffer and the mirror, and the stream has drained, or
            // died, by the end.
            .try_for_each(|piece| unsafe { self.enqueue(direction, piece, stream) });
        enqueued.and(stream.synchronize())
    }

    /// # Safety
    /// `piece` is in the buffer. That can be copied in this `direction`, and nothing else uses the
    /// mirror, until `stream` has drained.
    unsafe fn enqueue(&self, direction: Direction, piece: RowsAt, stream: &Stream) -> Result<()> {
        let (src_shift, dst_shift) =
            if direction == Direction::Down { (0, self.shift) } else { (self.shift, 0) };
        if !self.is_scattered {
            let src = pointer(piece.at + src_shift).cast_const();
            let dst = pointer(piece.at + dst_shift);
            let driver = stream.device().driver();
            // SAFETY: the rows lie in the caller's buffer and in the mirror, which last for the copy.
            return unsafe {
                driver.copy_strided(
                    direction,
                    src,
                    dst,
                    piece.rows,
                    RowsOnHost::Alike,
                    stream.raw(),
                )
            };
        }
        for run in piece.starts() {
            let src = pointer(run + src_shift);
            let dst = pointer(run + dst_shift);
            if gpu_at(run).is_some() {
                // SAFETY: the run lies in the caller's buffer and in the mirror, which last for the copy.
                unsafe { stream.copy(direction, src, dst, piece.rows.bytes) }?;
            } else {
                // SAFETY: the run lies in the caller's buffer and in the mirror, and both are on the host.
                unsafe { dst.copy_from_nonoverlapping(src, piece.rows.bytes) };
            }
        }
        Ok(())
    }
}

/// The memory of a mirror.
struct HostMemory {
    address: isize,
    _owner: Box<dyn Send>,
}

impl HostMemory {
    /// Allocates `len` bytes, of which so many will hold `data`.
    fn new(device: &Device, len: usize, data: usize) -> Result<Self> {
        if len > SPARSE_FROM.max(SPARSE_RATIO * data) {
            let segment = Segment::private(len)?;
            let address = segment.as_ptr().expose_provenance() as isize;
            return Ok(Self { address, _owner: Box::new(segment) });
        }
        let mut array = PinnedArray::<u8>::uninitialized(device.pinned_pool(), len)?;
        let address = array.as_mut_ptr().expose_provenance() as isize;
        Ok(Self { address, _owner: Box::new(array) })
    }
}

fn pointer(address: isize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

fn gpu_at(address: isize) -> Option<usize> {
    memory::gpu_of(pointer(address).cast())
}

/// Returns the stream that all mirrors of that `gpu` share.
fn stream_on(gpu: usize) -> Result<Stream> {
    static STREAMS: Mutex<Vec<Stream>> = Mutex::new(Vec::new());
    let mut streams = lock(&STREAMS);
    if let Some(stream) = streams.iter().find(|stream| stream.device().ordinal() == gpu) {
        return Ok(stream.clone());
    }
    let stream = Device::open(gpu)?.new_stream()?;
    streams.push(stream.clone());
    Ok(stream)
}

/// Returns the rows of the first `bytes(i)` of each block `i`, at their addresses.
fn first_rows(
    blocks: &[MappedBlock],
    bytes: impl Fn(usize) -> usize,
) -> impl Iterator<Item = RowsAt> {
    blocks.iter().enumerate().flat_map(move |(index, block)| {
        block.map.first(bytes(index)).map(|piece| piece.shifted(block.address))
    })
}

fn all_rows(blocks: &[MappedBlock]) -> impl Iterator<Item = RowsAt> {
    first_rows(blocks, |_| ALL_BYTES)
}

/// Returns the addresses from the lowest byte of data to the highest, if there are any.
fn span_of(blocks: &[MappedBlock]) -> Option<Range<isize>> {
    let mut lowest = isize::MAX;
    let mut end = isize::MIN;
    for piece in all_rows(blocks) {
        // A stride may be negative.
        for run in [piece.at, piece.start_of(piece.rows.count - 1)] {
            lowest = lowest.min(run);
            end = end.max(run + piece.rows.bytes as isize);
        }
    }
    (lowest < end).then_some(lowest..end)
}
