//! Step 1 of a call: from its arguments to a [`Call`] for the ranks to compare and a checked
//! [`Plan`] for a back end to run.

use std::fmt;

use allcomm_device::driver::RawStream;
use allcomm_types::plan::{Pattern, Plan};
use allcomm_types::{Datatype, ElementType, Error, Op, Plain, Reduction, Result};

use super::buffer::{Place, Raw};
use super::call::{Call, Collective, MemoryKind, Mode, digest};
use super::collective::{Combine, Definition};
use super::packing::Packings;
use super::rows;

/// The arguments of a collective. A buffer that this rank has no use for is not looked at.
#[derive(Clone, Copy, Debug)]
pub struct Arguments<'a> {
    /// One that takes arrays.
    pub collective: Collective,
    /// Of both buffers.
    pub element: Datatype,
    /// Of a reduction.
    pub op: Option<Op>,
    /// Of a collective that has one.
    pub root: Option<usize>,
    /// `None` where this rank's contribution is already in its place in `dst`.
    pub src: Option<Raw<'a>>,
    /// The only buffer that is written.
    pub dst: Raw<'a>,
}

/// A valid plan, and for device arrays what must happen before it runs.
#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    pub plan: Plan<'a>,
    pub device: Option<DeviceArrays>,
    pub shape: Shape<'a>,
}

/// What is behind a call's digest.
#[derive(Clone, Copy)]
pub(crate) enum Shape<'a> {
    /// None if the array is as good as flat.
    Axes(&'a [usize]),
    Other(&'a dyn fmt::Display),
}

impl Shape<'_> {
    pub const FLAT: Self = Self::Axes(&[]);
}

impl fmt::Display for Shape<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Axes([]) => f.write_str("shape=flat"),
            Self::Axes(axes) => write!(f, "shape={axes:?}"),
            Self::Other(other) => other.fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceArrays {
    pub ordinal: usize,
    /// The streams of the two buffers, often the same.
    pub streams: [RawStream; 2],
    /// Whether the call may return with its work still in those streams.
    pub mode: Mode,
    /// It runs beside the program, which may meanwhile make any driver call.
    pub is_started: bool,
}

impl<'a> Work<'a> {
    #[inline]
    pub fn on_host(plan: Plan<'a>) -> Self {
        Self { plan, device: None, shape: Shape::FLAT }
    }
}

impl<'a> Arguments<'a> {
    /// With no operator and no root.
    #[inline]
    pub fn new<T: Plain>(collective: Collective, src: Option<Raw<'a>>, dst: Raw<'a>) -> Self {
        Self { collective, element: Datatype::of::<T>(), op: None, root: None, src, dst }
    }

    /// With an operator.
    #[inline]
    pub fn op(self, op: Op) -> Self {
        Self { op: Some(op), ..self }
    }

    /// With a root.
    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root: Some(root), ..self }
    }

    /// Runs `body` on arguments that are not strided.
    ///
    /// # Safety
    /// The buffers are valid, and `body` is done with them when it returns.
    #[inline]
    pub(crate) unsafe fn packed(mut self, body: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let mut packings = self.pack();
            body(&self).map(|()| packings.write_back())
        }
    }

    /// # Safety
    /// The buffers are valid.
    #[inline]
    pub(crate) unsafe fn pack(&mut self) -> Packings {
        // SAFETY: the caller's promise.
        unsafe { Packings::new(&self.element, self.src.as_mut(), Some(&mut self.dst)) }
    }

    /// The call as far as it is known without looking at the buffers.
    #[inline]
    pub(crate) fn call(&self) -> Call {
        let root = self.root.map(|root| root as u32);
        Call { element: Some(self.element), op: self.op, root, ..Call::bare(self.collective) }
    }

    #[inline]
    fn pattern(&self, size: usize) -> Result<Pattern> {
        let root = self.root.unwrap_or(0);
        if root >= size {
            return Err(Error::invalid(format!("root {root} is not one of the {size} ranks")));
        }
        let row = self.definition();
        if self.op == Some(Op::Avg) && row.scan().is_some() {
            return Err(Error::invalid("a scan has no average; scan the sum, and divide"));
        }
        let fold = match row.combine {
            Combine::Concatenate => None,
            // No route runs this, which has only to have the lengths of a fold.
            Combine::Closure => Some(Reduction::new(ElementType::U8, Op::BitOr)?),
            _ => Some(self.element.reduction(self.op.expect("a reduction has an operator"))?),
        };
        Ok(row.pattern(root, fold))
    }

    #[inline]
    fn definition(&self) -> Definition {
        self.collective.definition().expect("the collective takes arrays")
    }

    /// Checks the arguments of a collective whose blocks are all equally long, and completes `call`.
    #[inline]
    pub(crate) fn uniform(&self, call: &mut Call, rank: usize, size: usize) -> Result<Work<'a>> {
        let mut work = self.locate(call, rank, size)?;
        let plan = &mut work.plan;
        let dst = self.dst;
        let outgoing = plan.outgoing_blocks();
        let incoming = plan.incoming_blocks();
        let count = match self.src {
            Some(src) if plan.sends() && outgoing == 1 => src.len,
            _ if incoming == 1 => dst.len,
            Some(src) => src.len / outgoing,
            None => dst.len / incoming,
        };
        let fits = |buffer: Raw, blocks: usize| blocks.checked_mul(count) == Some(buffer.len);
        let src = self.src.filter(|_| plan.sends());
        if src.is_some_and(|src| !fits(src, outgoing)) || (plan.writes() && !fits(dst, incoming)) {
            return Err(self.wrong_lengths(outgoing, incoming));
        }
        if let Some(src) = src.filter(|src| plan.writes() && src.shape.len() > 1)
            && rows::has_rows(&dst)
        {
            if !self.definition().is_elementwise() {
                rows::check_equal_parts(&src, &dst, count)?;
            } else if src.order_matters() && dst.order_matters() && src.shape != dst.shape {
                let from = src.shape;
                let to = dst.shape;
                return Err(Error::invalid(format!(
                    "the source has shape {from:?}, the destination {to:?}"
                )));
            }
        }
        call.count = count as u64;
        plan.block = count * self.element.size();
        if self.src.is_none() {
            plan.src = plan.dst_at(plan.incoming(rank));
        }
        Ok(work)
    }

    /// Checks all but the lengths, and leaves the plan's block length at zero.
    #[inline]
    pub(crate) fn locate(&self, call: &mut Call, rank: usize, size: usize) -> Result<Work<'a>> {
        let src = self.src.unwrap_or(self.dst);
        let dst = self.dst;
        let pattern = self.pattern(size)?;
        let plan = Plan { pattern, src: src.address, dst: dst.address, ..Plan::empty(rank, size) };
        let (src, dst) =
            (if plan.sends() { src } else { dst }, if plan.writes() { dst } else { src });
        let device = match (src.place, dst.place) {
            (Place::Host, Place::Host) => None,
            (
                Place::Device { ordinal, stream: from },
                Place::Device { ordinal: other, stream: to },
            ) if ordinal == other => {
                // Views of one region can overlap, which borrowed host buffers never do.
                let end = |raw: Raw| raw.address.wrapping_add(raw.len * self.element.size());
                let uses_both = self.src.is_some() && plan.sends() && plan.writes();
                if uses_both && src.address.max(dst.address) < end(src).min(end(dst)) {
                    return Err(Error::invalid("the source and the destination overlap"));
                }
                call.memory = MemoryKind::Device;
                Some(DeviceArrays {
                    ordinal,
                    streams: [from, to],
                    mode: Mode::Blocking,
                    is_started: false,
                })
            }
            (from, to) => return Err(wrong_places(from, to)),
        };
        // The ranks compare shapes and orders, so a guess does no harm between arrays of one shape.
        if (src.is_order_guessed || dst.is_order_guessed)
            && !(self.definition().is_elementwise() && src.shape == dst.shape)
        {
            src.expect_known_order()?;
            dst.expect_known_order()?;
        }
        if src.order_matters() && dst.order_matters() && src.order != dst.order {
            let from = src.order;
            let to = dst.order;
            return Err(Error::invalid(format!(
                "the source is in {from} order, the destination in {to} order"
            )));
        }
        // With a root, the only buffer that every rank has is the one that holds a block.
        let (block, other) = if pattern.personal { (dst, src) } else { (src, dst) };
        let compared = if block.order_matters() || self.root.is_some() { block } else { other };
        let mut shape = Shape::FLAT;
        if compared.order_matters() {
            shape = Shape::Axes(compared.shape);
            call.order = compared.order;
            call.digest = digest(compared.shape) as u32;
        }
        Ok(Work { plan, device, shape })
    }

    #[cold]
    fn wrong_lengths(&self, outgoing: usize, incoming: usize) -> Error {
        let element = self.element;
        let dst = self.dst.len;
        let Some(Raw { len: src, .. }) = self.src else {
            return Error::invalid(format!(
                "{dst} x {element} can't be cut into {incoming} equal parts, one for each rank"
            ));
        };
        let rule = match (outgoing, incoming) {
            (1, 1) => "they must be equally long".into(),
            (1, ranks) => format!("on {ranks} ranks the destination must be {ranks} times as long"),
            (ranks, 1) => format!("on {ranks} ranks the source must be {ranks} times as long"),
            (ranks, _) => format!("on {ranks} ranks they must be the same multiple of {ranks}"),
        };
        Error::invalid(format!(
            "the source holds {src} x {element} and the destination {dst}; {rule}"
        ))
    }
}

#[cold]
fn wrong_places(src: Place, dst: Place) -> Error {
    let words = |place| match place {
        Place::Host => Ok("on the host".into()),
        Place::Device { ordinal, .. } => Ok(format!("on GPU {ordinal}")),
        other => Err(other.unusable()),
    };
    match (words(src), words(dst)) {
        (Ok::<String, _>(src), Ok(dst)) => Error::invalid(format!(
            "the source is {src} and the destination {dst}; they must be in one place"
        )),
        (Err(error), _) | (_, Err(error)) => error,
    }
}
