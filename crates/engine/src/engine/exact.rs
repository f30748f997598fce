//! Correctly rounded sums and dot products over all ranks.
//!
//! Each rank adds its terms to a fixed-point accumulator. One all-reduce of integers, which no
//! route or order can change, adds the accumulators, and every rank rounds the same total.

use std::slice;

use allcomm_device::driver::{Direction, RawStream};
use allcomm_device::{Device, Pinned};
use allcomm_reduce::exact::{Accumulator, Adder, Terms};
use allcomm_types::{ElementType, Error, Op, Result};

use super::calls::Engine;
use crate::backend::device::routes::prepare;
use crate::model::buffer::{Place, Raw};
use crate::model::call::{Call, Collective, MemoryKind};
use crate::model::describe::{Arguments, DeviceArrays};
use crate::model::packing::Packings;
use crate::model::placement::Placement;

/// The elements of a device array that come to the host at a time: 1 MiB, so that a copy's fixed
/// cost of some microseconds is small beside the time to add them.
const PIECE: usize = 1 << 17;

/// # Safety
/// `x` and `y` describe buffers of `f64` that can be read.
pub(crate) unsafe fn perform(
    engine: &mut Engine,
    collective: Collective,
    mut x: Raw,
    mut y: Option<Raw>,
) -> Result<f64> {
    // SAFETY: the caller's promise.
    let _copies = unsafe { Packings::new(ElementType::F64, Some(&mut x), y.as_mut()) };
    // Neither the lengths nor the accumulator's are compared: they may differ, and it can't.
    let memory = if x.place == Place::Host { MemoryKind::Host } else { MemoryKind::Device };
    let (call, mut total) = (Call { memory, ..Call::bare(collective) }, Accumulator::default());
    engine.perform(&call, |engine| {
        let added = add(&mut total, &engine.member.placement, &mut engine.download_buffer, x, y);
        let words = total.words_mut();
        let sum = Arguments::new::<i64>(
            Collective::AllReduce,
            None,
            Raw::flat(words.as_mut_ptr(), words.len(), Place::Host),
        );
        let work = added.and_then(|()| {
            sum.op(Op::Sum).uniform(&mut sum.call(), engine.comm().rank, engine.comm().size())
        });
        engine.run(&call, work)
    })?;
    Ok(total.round())
}

/// Adds this rank's terms to `total`.
fn add(
    total: &mut Accumulator,
    placement: &Placement,
    buffer: &mut Option<Pinned>,
    x: Raw,
    y: Option<Raw>,
) -> Result<()> {
    let Some(arrays) = check(x, y.unwrap_or(x))? else {
        // SAFETY: both are host arrays of this length, borrowed for the call.
        placement.adder.add(total, unsafe { terms(x.address, y.map(|y| y.address), x.len) });
        return Ok(());
    };
    let device = placement.device_at(arrays.ordinal)?;
    prepare(None, device, arrays)?;
    let buffer = match buffer {
        Some(buffer) => buffer,
        empty => empty.insert(Pinned::new(device, 4 * PIECE * size_of::<f64>())?),
    };
    // A dot product of an array with itself, as in a norm, copies it once.
    let (stream, squares) = (arrays.streams[0], y.is_some_and(|y| y.address == x.address));
    let download = Download { device, stream, buffer, x, y: y.filter(|_| !squares), squares };
    download.add_to(total, &placement.adder).inspect_err(|_| {
        // No copy may outlive the call. The first error is the one to report.
        let _ = download.wait();
    })
}

/// Checks that `x` and `y` pair up element by element, and says where they are if on a GPU.
fn check(x: Raw, y: Raw) -> Result<Option<DeviceArrays>> {
    let problem = match (x.place, y.place) {
        (place @ Place::Unusable(_), _) | (_, place @ Place::Unusable(_)) => {
            return Err(place.unusable());
        }
        _ if x.len != y.len => {
            format!("x holds {} x f64 and y {}; they must be equally long", x.len, y.len)
        }
        _ if x.order_matters() && y.order_matters() && (x.shape, x.order) != (y.shape, y.order) => {
            let [x, y] = [x, y].map(|raw| format!("shape {:?} in {} order", raw.shape, raw.order));
            format!("x has {x} and y {y}; they must be laid out alike")
        }
        (Place::Host, Place::Host) => return Ok(None),
        (Place::Device { ordinal, stream }, Place::Device { ordinal: other, stream: second })
            if ordinal == other =>
        {
            return Ok(Some(DeviceArrays {
                ordinal,
                streams: [stream, second],
                only_enqueues: false,
            }));
        }
        _ => {
            let [x, y] = [x, y].map(|raw| match raw.place {
                Place::Device { ordinal, .. } => format!("GPU {ordinal}"),
                _ => "the host".into(),
            });
            format!("x is on {x} and y on {y}; they must be in one place")
        }
    };
    Err(Error::invalid(problem))
}

/// # Safety
/// Each address holds `len` of `f64` in host memory, which nothing writes during `'a`.
unsafe fn terms<'a>(x: *mut u8, y: Option<*mut u8>, len: usize) -> Terms<'a> {
    // SAFETY: the caller's promise.
    let values = |address: *mut u8| unsafe { slice::from_raw_parts(address.cast(), len) };
    y.map_or(Terms::Values(values(x)), |y| Terms::Products(values(x), values(y)))
}

/// Device arrays, whose streams have drained, on their way to the host. Pieces land in two slots by
/// turns, so that one is copied while the one before is added.
struct Download<'a> {
    device: &'a Device,
    stream: RawStream,
    /// Two slots, each with room for a piece of `x` and one of `y`.
    buffer: &'a Pinned,
    x: Raw<'a>,
    y: Option<Raw<'a>>,
    /// Whether the terms are the squares of `x`.
    squares: bool,
}

impl Download<'_> {
    fn add_to(&self, total: &mut Accumulator, adder: &Adder) -> Result<()> {
        self.start(0)?;
        for piece in 0..self.x.len.div_ceil(PIECE) {
            self.wait()?;
            self.start(piece + 1)?;
            let [x, y] = self.slot(piece);
            let y = if self.squares { Some(x) } else { self.y.and(Some(y)) };
            // SAFETY: this piece has landed, and the copies in flight go to the other slot.
            adder.add(total, unsafe { terms(x, y, self.len(piece)) });
        }
        Ok(())
    }

    fn len(&self, piece: usize) -> usize {
        self.x.len.saturating_sub(piece * PIECE).min(PIECE)
    }

    fn slot(&self, piece: usize) -> [*mut u8; 2] {
        let first = self.buffer.as_ptr().cast::<f64>();
        [0, 1].map(|array| first.wrapping_add((piece % 2 * 2 + array) * PIECE).cast())
    }

    /// Enqueues the copies of a piece, if there is one of that number.
    fn start(&self, piece: usize) -> Result<()> {
        let (at, bytes) = (piece * PIECE * size_of::<f64>(), self.len(piece) * size_of::<f64>());
        let arrays = [Some(self.x), self.y].into_iter().flatten().filter(|_| bytes > 0);
        for (array, dst) in arrays.zip(self.slot(piece)) {
            let src = array.address.wrapping_add(at);
            // SAFETY: the piece lies within the array, nothing reads its slot before `wait`, and
            // the call doesn't return before that either.
            unsafe { self.device.driver().copy(Direction::Down, src, dst, bytes, self.stream) }?;
        }
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: `x` is borrowed for the call, and keeps its stream alive.
        unsafe { self.device.driver().synchronize_stream(self.stream) }
    }
}
