//! Correctly rounded sums and dot products over all ranks.
//!
//! Each rank adds its terms to a fixed-point accumulator. One all-reduce of integers, which no
//! route or order can change, adds the accumulators, and every rank rounds the same total.

use allcomm_reduce::exact::Accumulator;
use allcomm_types::{ElementType, Error, Op, Result};

use super::calls::Engine;
use crate::backend::device::download::{DownloadBuffer, terms};
use crate::backend::device::routes::prepare;
use crate::model::buffer::{Place, Raw};
use crate::model::call::{Call, Collective, MemoryKind, Mode};
use crate::model::describe::{Arguments, DeviceArrays};
use crate::model::packing::Packings;
use crate::progress::member::Member;

/// # Safety
/// `x` and `y` describe buffers of `f64` that can be read.
pub(crate) unsafe fn perform(
    engine: &mut Engine,
    collective: Collective,
    mut x: Raw,
    mut y: Option<Raw>,
) -> Result<f64> {
    // SAFETY: the caller's promise.
    let _copies = unsafe { Packings::new(&ElementType::F64.into(), Some(&mut x), y.as_mut()) };
    // Neither the lengths nor the accumulator's are compared: they may differ, and it can't.
    let memory = if x.place == Place::Host { MemoryKind::Host } else { MemoryKind::Device };
    let call = Call { memory, ..Call::bare(collective) };
    let mut total = Accumulator::default();
    engine.perform(&call, |engine| {
        let added = add(&mut total, &engine.member, &mut engine.download_buffer, x, y);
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
    member: &Member,
    buffer: &mut Option<DownloadBuffer>,
    x: Raw,
    y: Option<Raw>,
) -> Result<()> {
    let Some(arrays) = check(x, y.unwrap_or(x))? else {
        // SAFETY: both are host arrays of this length, borrowed for the call.
        member.placement.adder.add(total, unsafe { terms(x.address, y.map(|y| y.address), x.len) });
        return Ok(());
    };
    let device = member.placement.device_at(arrays.ordinal)?;
    prepare(None, member, arrays)?;
    let buffer = match buffer {
        Some(buffer) => buffer,
        empty => empty.insert(DownloadBuffer::new(device)?),
    };
    // SAFETY: both are device arrays of this length, borrowed for the call, and their streams have drained.
    unsafe { buffer.add(total, &member.placement.adder, x, y) }
}

/// Checks that `x` and `y` pair up element by element, and says where they are if on a GPU.
fn check(x: Raw, y: Raw) -> Result<Option<DeviceArrays>> {
    if x.shape != y.shape {
        x.expect_known_order()?;
        y.expect_known_order()?;
    }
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
                mode: Mode::Blocking,
                is_started: false,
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
