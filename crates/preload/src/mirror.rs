//! A device buffer's stand-in on the host.
//!
//! Its data lie as far apart as the buffer's, so that MPI is handed another address and nothing else: the counts, types,
//! operators and statuses stay the program's. Only the data are copied back, since a kernel or another receive may be writing the gaps.

use std::ffi::c_void;
use std::sync::Mutex;

use allcomm_device::driver::{Direction, Rows};
use allcomm_device::{Device, PinnedArray, Stream};
use allcomm_shm::Segment;
use allcomm_types::{Result, lock};

use crate::call::Side;
use crate::datatypes::{Layout, Measure};
use crate::memory;

/// A mirror that is longer than this, and mostly gaps, is not pinned. Only the pages that hold data then cost memory.
const SPARSE_FROM: usize = 16 << 20;

/// A copy takes about as long to start as to move this many bytes. So gaps are downloaded too if they are shorter on average.
const WORTH_A_COPY: usize = 32 << 10;

pub struct Mirror {
    /// Of each block: its address, and where its data are from there.
    blocks: Vec<(isize, Layout)>,
    /// From an address in the buffer to that in the mirror.
    shift: isize,
    /// The first byte of data, and the length from there to the last.
    span: (isize, usize),
    /// The buffer is `MPI_BOTTOM`, so each run may be somewhere else.
    is_scattered: bool,
    /// It doesn't wait for the kernels that the program has launched since its call.
    stream: Stream,
    _memory: Box<dyn Send>,
}

fn pointer(address: isize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

fn runs((at, rows): (isize, Rows)) -> impl Iterator<Item = isize> {
    (0..rows.count as isize).map(move |row| at + row * rows.stride)
}

fn stream_on(gpu: usize) -> Result<Stream> {
    static STREAMS: Mutex<Vec<Stream>> = Mutex::new(Vec::new());
    let mut streams = lock(&STREAMS);
    if let Some(stream) = streams.iter().find(|stream| stream.device().ordinal() == gpu) {
        return Ok(stream.clone());
    }
    Device::open(gpu)?.new_stream().inspect(|stream| streams.push(stream.clone()))
}

impl Mirror {
    /// For the first `count` blocks of `side`. `None` if they are empty or on the host, or MPI will refuse them.
    ///
    /// # Safety
    /// The side is as valid as MPI needs it to be.
    pub unsafe fn new((side, count): (Side, usize)) -> Result<Option<Self>> {
        if count == 0 || !memory::may_be_on_gpu(side.address) {
            return Ok(None);
        }
        // SAFETY: the caller's promise, and a block that was measured has a live type.
        let blocks = unsafe {
            let blocks = side.blocks(count, |datatype| Measure::of(datatype));
            blocks
                .map(|block| {
                    block.map(|it| {
                        (it.address.expose_provenance() as isize, Layout::of(it.datatype, it.count))
                    })
                })
                .collect()
        };
        let Some::<Vec<_>>(blocks) = blocks else { return Ok(None) };
        let all = || rows(&blocks, |_| usize::MAX);
        let is_scattered = side.address.is_null();
        let gpu = match is_scattered {
            true => all().flat_map(runs).find_map(|run| memory::gpu_of(pointer(run).cast())),
            false => memory::gpu_of(side.address),
        };
        let ends = all().flat_map(|(at, it)| {
            [at, at + (it.count as isize - 1) * it.stride].map(|run| (run, run + it.bytes as isize))
        });
        let (Some(gpu), Some((first, end))) =
            (gpu, ends.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))))
        else {
            return Ok(None);
        };
        // The data keep their alignment.
        let stream = stream_on(gpu)?;
        let start = first & !63;
        let len = end.abs_diff(start);
        let data = all().map(|(_, it)| it.bytes * it.count).sum::<usize>();
        let (address, _memory): (_, Box<dyn Send>) = if len > SPARSE_FROM.max(4 * data) {
            Segment::private(len).map(|it| (it.as_ptr(), Box::new(it) as _))?
        } else {
            PinnedArray::<u8>::uninitialized(stream.device().pinned_pool(), len)
                .map(|mut it| (it.as_mut_ptr(), Box::new(it) as _))?
        };
        let shift = address.expose_provenance() as isize - start;
        let span = (first, end.abs_diff(first));
        Ok(Some(Self { blocks, shift, span, is_scattered, stream, _memory }))
    }

    /// What stands for the buffer's `address`.
    pub fn translate(&self, address: *mut c_void) -> *mut c_void {
        pointer((address.addr() as isize).wrapping_add(self.shift)).cast()
    }

    /// Waits for the default stream, and then downloads the data if they are `needed`.
    ///
    /// # Safety
    /// The program has lent MPI the buffer, and MPI is not using the mirror.
    pub unsafe fn prepare(&self, needed: bool) -> Result<()> {
        let stream = self.stream.device().default_stream();
        let (first, len) = self.span;
        let copies = || rows(&self.blocks, |_| usize::MAX).count();
        // SAFETY: the caller's promise. The driver refuses a span that is not all in one allocation.
        unsafe {
            let whole = || {
                stream
                    .copy(Direction::Down, pointer(first), pointer(first + self.shift), len)
                    .is_ok()
            };
            let is_done = !needed
                || (!self.is_scattered
                    && (2..).contains(&copies())
                    && len / copies() < WORTH_A_COPY
                    && whole());
            self.copy(Direction::Down, |_| if is_done { 0 } else { usize::MAX }, &stream)
        }
    }

    /// Gives the program the first `filled(i)` bytes of each block `i`.
    ///
    /// # Safety
    /// The program has lent MPI the buffer to write, and MPI has done with the mirror.
    pub unsafe fn upload(&self, filled: impl Fn(usize) -> usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(Direction::Up, filled, &self.stream) }
    }

    unsafe fn copy(
        &self,
        direction: Direction,
        bytes: impl Fn(usize) -> usize,
        stream: &Stream,
    ) -> Result<()> {
        let ends = |at: isize| match direction {
            Direction::Down => (pointer(at).cast_const(), pointer(at + self.shift)),
            _ => (pointer(at + self.shift).cast_const(), pointer(at)),
        };
        // SAFETY: the rows lie in the buffer and in the mirror, and the stream has drained, or died, by the end.
        let enqueued = rows(&self.blocks, bytes).try_for_each(|(at, rows)| unsafe {
            if !self.is_scattered {
                return stream.device().driver().copy_rows(direction, ends(at), rows, stream.raw());
            }
            runs((at, rows)).try_for_each(|run| {
                match (ends(run), memory::gpu_of(pointer(run).cast())) {
                    ((src, dst), Some(_)) => stream.copy(direction, src, dst, rows.bytes),
                    ((src, dst), None) => {
                        dst.copy_from_nonoverlapping(src, rows.bytes);
                        Ok(())
                    }
                }
            })
        });
        enqueued.and(stream.synchronize())
    }
}

/// The rows of the first `bytes(i)` of each block `i`, at their addresses.
fn rows(
    blocks: &[(isize, Layout)],
    bytes: impl Fn(usize) -> usize,
) -> impl Iterator<Item = (isize, Rows)> {
    (blocks.iter().enumerate()).flat_map(move |(index, (address, layout))| {
        layout.first(bytes(index)).map(move |(at, rows)| (address + at, rows))
    })
}
