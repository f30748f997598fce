//! Correctly rounded sums and dot products over all ranks.
//!
//! Each rank adds its terms to a fixed-point accumulator. One all-reduce of integers, which no
//! route or order can change, adds the accumulators, and every rank rounds the same total.

use allcomm_reduce::exact::Accumulator;
use allcomm_types::plan::Plan;
use allcomm_types::{ElementType, Error, Op, Result};

use super::calls::Engine;
use super::started::CompositeBody;
use crate::backend::device::download::{DownloadBuffer, terms};
use crate::backend::device::prepare;
use crate::model::buffer::{Place, Raw};
use crate::model::call::{Call, MemoryKind};
use crate::model::collective::Collective;
use crate::model::describe::{Arguments, Described, DeviceArrays, Work};
use crate::model::packing::Packings;

/// One rank's terms: the elements of `x`, or their products with those of `y`.
pub(crate) struct Operands {
    x: Raw<'static>,
    y: Option<Raw<'static>>,
    /// The contiguous copies that `x` and `y` point to, if the arrays are strided. Nothing is written back.
    _copies: Packings,
}

impl Operands {
    /// Takes the arrays of a call on `rank` of `size`, and describes the call. Its work only says where the arrays are.
    ///
    /// # Safety
    /// `x` and `y` describe buffers of `f64` that can be read, and that nothing writes, for as long as the result is used.
    pub unsafe fn new(
        mut x: Raw,
        mut y: Option<Raw>,
        rank: usize,
        size: usize,
    ) -> (Self, Described<'static>) {
        // SAFETY: the caller has promised that both can be read.
        let copies = unsafe { Packings::new(&ElementType::F64.into(), Some(&mut x), y.as_mut()) };
        let collective = if y.is_some() { Collective::ExactDot } else { Collective::ExactSum };
        let memory = if x.place == Place::Host { MemoryKind::Host } else { MemoryKind::Device };
        // The arrays' lengths may differ between ranks and the accumulator's can't, so the header has no count.
        let call = Call { memory, ..Call::bare(collective) };
        let nothing = Work::on_host(Plan::empty(rank, size));
        let work = check(x, y.unwrap_or(x)).map(|device| Work { device, ..nothing });
        let flat = |raw: Raw| Raw::flat(raw.address, raw.len, raw.place);
        (Self { x: flat(x), y: y.map(flat), _copies: copies }, Described { call, work })
    }

    /// Makes the call that [`new`](Self::new) has described, and returns the total.
    pub fn perform(&self, engine: &mut Engine, call: &Call, work: Result<Work>) -> Result<f64> {
        let mut total = Accumulator::default();
        engine.perform(call, |engine| {
            if let Err(error) = work.and_then(|work| self.add_to(&mut total, engine, work.device)) {
                return engine.run(call, Err(error));
            }
            let words = total.words_mut();
            let words = Raw::flat(words.as_mut_ptr(), words.len(), Place::Host);
            let sum = Arguments::new::<i64>(Collective::AllReduce, None, words).op(Op::Sum);
            engine.run(call, sum.describe(engine.comm().rank, engine.comm().size()).work)
        })?;
        Ok(total.round())
    }

    /// The steps that make the call later, and give its total to `deliver`.
    pub fn into_steps(self, deliver: impl FnOnce(f64) + Send + 'static) -> CompositeBody {
        Box::new(move |engine, call, work| {
            deliver(self.perform(engine, call, work)?);
            Ok(())
        })
    }

    /// Adds the terms to `total`. `arrays` says where they are, if on a GPU.
    fn add_to(
        &self,
        total: &mut Accumulator,
        engine: &mut Engine,
        arrays: Option<DeviceArrays>,
    ) -> Result<()> {
        let Self { x, y, .. } = *self;
        let member = &engine.member;
        let adder = &member.placement.adder;
        let Some(arrays) = arrays else {
            // SAFETY: `check` found both on the host and equally long, and the caller of `new` promised that nothing writes them.
            adder.add(total, unsafe { terms(x.address, y.map(|y| y.address), x.len) });
            return Ok(());
        };
        let device = member.placement.device_at(arrays.ordinal)?;
        prepare(None, member, arrays)?;
        let buffer = match &mut engine.download_buffer {
            Some(buffer) => buffer,
            none => none.insert(DownloadBuffer::new(device)?),
        };
        // SAFETY: `check` found both on this device and equally long, `prepare` has waited for their streams, and the
        // caller of `new` promised that nothing else writes them.
        unsafe { buffer.add(total, adder, x, y) }
    }
}

/// Checks that `x` and `y` pair up element by element, and says where they are if on a GPU.
fn check(x: Raw, y: Raw) -> Result<Option<DeviceArrays>> {
    if x.shape != y.shape {
        x.expect_known_order()?;
        y.expect_known_order()?;
    }
    for place in [x.place, y.place] {
        if let Place::Unusable(_) = place {
            return Err(place.unusable());
        }
    }
    if x.len != y.len {
        let message = format!("x holds {} x f64 and y {}; they must be equally long", x.len, y.len);
        return Err(Error::invalid(message));
    }
    if x.order_matters() && y.order_matters() && (x.shape != y.shape || x.order != y.order) {
        let layout = |raw: Raw| format!("shape {:?} in {} order", raw.shape, raw.order);
        let message =
            format!("x has {} and y {}; they must be laid out alike", layout(x), layout(y));
        return Err(Error::invalid(message));
    }
    let device = DeviceArrays::of(x.place, y.place);
    if device.is_some() || (x.place == Place::Host && y.place == Place::Host) {
        return Ok(device);
    }
    let place = |raw: Raw| match raw.place {
        Place::Device { ordinal, .. } => format!("GPU {ordinal}"),
        _ => "the host".into(),
    };
    Err(Error::invalid(format!(
        "x is on {} and y on {}; they must be in one place",
        place(x),
        place(y)
    )))
}
