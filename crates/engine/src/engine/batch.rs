//! Many small arrays as one all-reduce: they are packed side by side in scratch memory, reduced there, and unpacked.

use std::fmt;

use allcomm_device::Device;
use allcomm_device::driver::RawStream;
use allcomm_device::kernel::{Guard, Piece};
use allcomm_types::plan::Plan;
use allcomm_types::{Datatype, Error, Layout, Op, Result};

use super::calls::Engine;
use crate::backend::device::routes::prepare;
use crate::backend::device::slabs;
use crate::model::buffer::{Place, Raw};
use crate::model::call::{Call, Collective, digest};
use crate::model::describe::{Arguments, Shape, Work};
use crate::model::fallible;
use crate::model::outcome::Outcome;
use crate::model::packing::Strided;

/// The most runs of like arrays that a report lists.
const LISTED: usize = 8;

/// Where the arrays are. They are valid for as long as this is used.
pub(crate) struct Batch {
    element: Datatype,
    arrays: Vec<Array>,
    /// Of each run of arrays that have the same, with the length of the run.
    layouts: Vec<(Layout, usize)>,
}

struct Array {
    address: *mut u8,
    len: usize,
    strided: Option<Box<Strided>>,
}

impl Batch {
    /// The call, and work whose plan has no addresses yet.
    pub fn describe<'a>(
        (element, op): (Datatype, Op),
        arrays: impl ExactSizeIterator<Item = Raw<'a>>,
        (rank, size): (usize, usize),
    ) -> (Self, Call, Result<Work<'static>>) {
        let mut batch = Self { element, arrays: Vec::new(), layouts: Vec::new() };
        let collective = Collective::AllReduceMany;
        let dst = Raw::flat::<u8>(std::ptr::null(), 0, Place::Host);
        let all = Arguments { collective, element, op: Some(op), root: None, src: None, dst };
        let mut call = all.call();
        let work = batch.add(arrays).and_then(|(len, place)| {
            Layout::from(len).bytes(element)?;
            Arguments { dst: Raw { len, place, ..dst }, ..all }.uniform(&mut call, rank, size)
        });
        call.digest = digest(&batch.layouts) as u32;
        (batch, call, work)
    }

    /// Returns the number of all their elements, and where they are.
    fn add<'a>(
        &mut self,
        arrays: impl ExactSizeIterator<Item = Raw<'a>>,
    ) -> Result<(usize, Place)> {
        self.arrays = fallible::with_capacity(arrays.len())?;
        let mut total = 0usize;
        let mut first = None;
        for (index, raw) in arrays.enumerate() {
            let (place, strided) = match raw.place {
                Place::Unusable(_) => return Err(raw.place.unusable()),
                Place::Strided => {
                    (Place::Host, Some(Box::new(Strided::of(&raw, self.element.size()))))
                }
                place => (place, None),
            };
            if *first.get_or_insert(place) != place {
                return Err(Error::invalid(format!(
                    "arrays 0 and {index} are in different places; all must be on the host, or on one stream of a GPU"
                )));
            }
            let layout = if raw.order_matters() {
                Layout::new(raw.shape, raw.order)
            } else {
                raw.len.into()
            };
            match self.layouts.last_mut() {
                Some((last, count)) if *last == layout => *count += 1,
                _ => fallible::push(&mut self.layouts, (layout, 1))?,
            }
            self.arrays.push(Array { address: raw.address, len: raw.len, strided });
            total = total.saturating_add(raw.len);
        }
        Ok((total, first.unwrap_or(Place::Host)))
    }

    /// # Safety
    /// `call` and `work` came with it, and the arrays can be read and written.
    pub unsafe fn run(&self, engine: &mut Engine, call: &Call, work: Result<Work>) -> Outcome<()> {
        let member = engine.member.clone();
        let packed = work.and_then(|work| {
            let (gpu, room) = match work.device {
                None => (None, engine.scratch.on_host(work.plan.block)?),
                Some(arrays) => {
                    // It refuses a stream that is being captured, before anything has joined the capture.
                    prepare(None, &member, arrays)?;
                    let device = member.placement.device_at(arrays.ordinal)?;
                    let room =
                        engine.scratch.on_device(work.plan.block, device, &member.job.cleanup)?;
                    (Some((device, arrays.streams[1])), room)
                }
            };
            // SAFETY: the caller's promise, and there is room for all.
            unsafe { self.copy::<true>(room, gpu) }?;
            let plan = Plan { src: room, dst: room, ..work.plan };
            Ok((Work { plan, shape: Shape::Other(self), ..work }, gpu))
        });
        let outcome = engine.run(call, packed.clone().map(|(work, _)| work)).and_then(|()| {
            // SAFETY: the caller's promise, and the call has left the results there.
            Ok(packed.and_then(|(work, gpu)| unsafe { self.copy::<false>(work.plan.dst, gpu) })?)
        });
        engine.scratch.trim();
        outcome
    }

    /// Copies between the arrays and the `packed` elements, and waits for that.
    unsafe fn copy<const PACKS: bool>(
        &self,
        packed: *mut u8,
        gpu: Option<(&Device, RawStream)>,
    ) -> Result<()> {
        let size = self.element.size();
        let pieces = self.arrays.iter().scan(packed, |next, array| {
            let bytes = array.len * size;
            let own = array.address;
            let packed = std::mem::replace(next, next.wrapping_add(bytes));
            let (src, dst) = if PACKS { (own, packed) } else { (packed, own) };
            Some(Piece { src, dst, bytes })
        });
        // SAFETY: the callers' promise, and a stream has drained, or died, by the end.
        unsafe {
            if let Some((device, stream)) = gpu {
                let enqueued = slabs::copy(device, Guard::NONE, pieces, stream);
                return enqueued.and(device.driver().synchronize_stream(stream));
            }
            for (Array { len, strided, .. }, Piece { src, dst, bytes }) in
                self.arrays.iter().zip(pieces)
            {
                if !PACKS {
                    self.element.repair(src.cast_mut(), *len);
                }
                match strided {
                    Some(array) if PACKS => array.pack(0..*len, dst),
                    Some(array) => array.unpack(0..*len, src.cast_mut()),
                    None => src.copy_to_nonoverlapping(dst, bytes),
                }
            }
        }
        Ok(())
    }
}

impl fmt::Display for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = |(layout, count): &(Layout, usize)| match layout.shape() {
            [len] => format!("{count} of {len}"),
            _ => format!("{count} of {layout}"),
        };
        let mut runs = Vec::from_iter(self.layouts.iter().take(LISTED).map(words));
        runs.extend(
            (self.layouts.len() > LISTED)
                .then(|| format!("... #{:08x}", digest(&self.layouts) as u32)),
        );
        write!(f, "arrays=[{}]", runs.join(", "))
    }
}
