//! Step 1 of a call: from its arguments to a [`Call`] for the ranks to compare and a checked
//! [`Plan`] for a route to run. What each collective needs comes from its row in the [table](super::collective).

use std::fmt;

use allcomm_device::driver::RawStream;
use allcomm_types::plan::{Pattern, Plan};
use allcomm_types::{Datatype, ElementType, Error, Op, Plain, Reduction, Result};

use super::buffer::{Place, Raw};
use super::call::{Call, MemoryKind, Mode, digest};
use super::collective::{Collective, Combine, Definition, InPlace};
use super::packing::Packings;
use super::rows::{self, UsedArrays};

/// The arguments of a collective. A buffer that this rank has no use for is not looked at.
#[derive(Clone, Copy, Debug)]
pub struct Arguments<'a> {
    /// The collective, which must have a [`Definition`].
    pub collective: Collective,
    /// The element type of both buffers.
    pub element: Datatype,
    /// The operator, if the collective [takes one](Definition::takes_operator).
    pub op: Option<Op>,
    /// The root, if the collective [takes one](Definition::takes_root).
    pub root: Option<usize>,
    /// The source, or `None` for a call [in place](InPlace).
    pub src: Option<Raw<'a>>,
    /// The destination, which is the only buffer that is written.
    pub dst: Raw<'a>,
}

/// A call, and this rank's part in it. A rank whose arguments are wrong has an error in the place of its work, and still
/// joins the call, so that the others hear of it.
pub(crate) struct Described<'a> {
    pub call: Call,
    pub work: Result<Work<'a>>,
}

/// What one rank does in a call.
#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    /// The plan, which is valid.
    pub plan: Plan<'a>,
    /// Where the arrays are, if they are on a GPU.
    pub device: Option<DeviceArrays>,
    pub terms: Terms<'a>,
}

impl<'a> Work<'a> {
    #[inline]
    pub fn on_host(plan: Plan<'a>) -> Self {
        Self { plan, device: None, terms: Terms::FLAT }
    }
}

/// What a call's digest stands for. A report spells it out if the ranks' digests differ.
#[derive(Clone, Copy)]
pub(crate) enum Terms<'a> {
    /// The shape of an array, which is empty if the array is as good as flat.
    Shape(&'a [usize]),
    /// Lines of `name=value`.
    Other(&'a dyn fmt::Display),
}

impl Terms<'_> {
    pub const FLAT: Self = Self::Shape(&[]);
}

impl fmt::Display for Terms<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shape([]) => f.write_str("shape=flat"),
            Self::Shape(axes) => write!(f, "shape={axes:?}"),
            Self::Other(other) => other.fmt(f),
        }
    }
}

/// The GPU and the streams of a call's arrays.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceArrays {
    pub ordinal: usize,
    /// The source's stream and then the destination's, which are often the same. The call's work goes in the last.
    pub streams: [RawStream; 2],
    /// Whether the call may return with its work still in those streams.
    pub mode: Mode,
    /// The call runs beside the program, which may meanwhile make any driver call.
    pub is_started: bool,
}

impl DeviceArrays {
    /// The arrays of a blocking call whose buffers are in these places, if those are on one GPU.
    #[inline]
    pub fn of(src: Place, dst: Place) -> Option<Self> {
        let Place::Device { ordinal, stream: src_stream } = src else { return None };
        let Place::Device { ordinal: dst_ordinal, stream: dst_stream } = dst else { return None };
        let streams = [src_stream, dst_stream];
        (ordinal == dst_ordinal).then_some(Self {
            ordinal,
            streams,
            mode: Mode::Blocking,
            is_started: false,
        })
    }

    /// The stream that the call's work goes in, which is the destination's.
    #[inline]
    pub fn work_stream(&self) -> RawStream {
        let [_, dst] = self.streams;
        dst
    }
}

impl<'a> Arguments<'a> {
    /// Arguments with no operator and no root.
    #[inline]
    pub fn new<T: Plain>(collective: Collective, src: Option<Raw<'a>>, dst: Raw<'a>) -> Self {
        Self { collective, element: Datatype::of::<T>(), op: None, root: None, src, dst }
    }

    /// The same arguments, with an operator.
    #[inline]
    pub fn op(self, op: Op) -> Self {
        Self { op: Some(op), ..self }
    }

    /// The same arguments, with a root.
    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root: Some(root), ..self }
    }

    /// Runs `body` on arguments that are not strided.
    ///
    /// # Safety
    /// Both buffers can be read and the destination written, and `body` is done with them when it returns.
    #[inline]
    pub(crate) unsafe fn packed(mut self, body: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        // SAFETY: the caller has promised that the buffers can be read.
        let mut packings = unsafe { self.pack() };
        body(&self)?;
        // SAFETY: the caller has promised that the destination can be written, and that `body` is done with its copy.
        unsafe { packings.write_back() };
        Ok(())
    }

    /// Points the buffers that need it at contiguous copies, which last as long as the result.
    ///
    /// # Safety
    /// Both buffers can be read.
    #[inline]
    pub(crate) unsafe fn pack(&mut self) -> Packings {
        // SAFETY: packing only reads the buffers, which the caller allows.
        unsafe { Packings::new(&self.element, self.src.as_mut(), Some(&mut self.dst)) }
    }

    /// The call as far as it is known without looking at the buffers.
    #[inline]
    pub(crate) fn call(&self) -> Call {
        let root = self.root.map(|root| root as u32);
        Call { element: Some(self.element), op: self.op, root, ..Call::bare(self.collective) }
    }

    #[inline]
    fn definition(&self) -> Definition {
        self.collective.definition().expect("the collective takes arrays")
    }

    /// The buffers that the call uses on `rank`.
    pub(crate) fn used_arrays(&self, rank: usize) -> UsedArrays<'a> {
        let row = self.definition();
        let root = self.root.unwrap_or(0);
        UsedArrays {
            src: if row.senders.includes(rank, root) { self.src } else { None },
            dst: row.receivers.includes(rank, root).then_some(self.dst),
        }
    }

    /// Checks the root and the operator, and gives the collective's pattern with them.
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
            // No route runs this reduction. It only gives the plan the lengths of a fold.
            Combine::Closure => Some(Reduction::new(ElementType::U8, Op::BitOr)?),
            _ => Some(self.element.reduction(self.op.expect("a reduction has an operator"))?),
        };
        Ok(row.pattern(root, fold))
    }

    /// Checks the arguments of a collective whose blocks are all equally long, on `rank` of `size`.
    #[inline]
    pub(crate) fn describe(&self, rank: usize, size: usize) -> Described<'a> {
        let mut call = self.call();
        let work = self.equal_blocks(&mut call, rank, size);
        Described { call, work }
    }

    #[inline]
    fn equal_blocks(&self, call: &mut Call, rank: usize, size: usize) -> Result<Work<'a>> {
        let mut work = self.locate(call, rank, size)?;
        let plan = &mut work.plan;
        let count = self.block_len(plan)?;
        if let Some(src) = &self.src
            && plan.sends()
            && plan.writes()
        {
            self.check_shapes(src, count)?;
        }
        call.count = count as u64;
        plan.block = count * self.element.size();
        if self.src.is_none() {
            plan.src = plan.dst_at(plan.incoming(rank));
        }
        Ok(work)
    }

    /// The number of elements in a block. It fails unless each buffer that this rank uses holds its number of blocks.
    #[inline]
    fn block_len(&self, plan: &Plan) -> Result<usize> {
        let outgoing = plan.outgoing_blocks();
        let incoming = plan.incoming_blocks();
        let count = match &self.src {
            Some(src) if plan.sends() && outgoing == 1 => src.len,
            _ if incoming == 1 => self.dst.len,
            Some(src) => src.len / outgoing,
            None => self.dst.len / incoming,
        };
        let holds = |buffer: &Raw, blocks: usize| blocks.checked_mul(count) == Some(buffer.len);
        let src_fits = !plan.sends() || self.src.as_ref().is_none_or(|src| holds(src, outgoing));
        let dst_fits = !plan.writes() || holds(&self.dst, incoming);
        if src_fits && dst_fits { Ok(count) } else { Err(self.wrong_lengths(outgoing, incoming)) }
    }

    /// Checks that the shapes of this rank's source and destination go together, for blocks of `count` elements.
    #[inline]
    fn check_shapes(&self, src: &Raw, count: usize) -> Result<()> {
        let dst = &self.dst;
        if src.shape.len() < 2 || !rows::has_rows(dst) {
            return Ok(());
        }
        if !self.definition().is_elementwise() {
            return rows::check_equal_parts(src, dst, count);
        }
        if src.order_matters() && dst.order_matters() && src.shape != dst.shape {
            return Err(Error::invalid(format!(
                "the source has shape {:?}, the destination {:?}",
                src.shape, dst.shape
            )));
        }
        Ok(())
    }

    /// Checks all but the lengths, and notes in `call` where the arrays are and how they are laid out. It leaves the
    /// plan's block length at zero.
    #[inline]
    pub(crate) fn locate(&self, call: &mut Call, rank: usize, size: usize) -> Result<Work<'a>> {
        let mut src = self.src.unwrap_or(self.dst);
        let mut dst = self.dst;
        let pattern = self.pattern(size)?;
        let plan = Plan { pattern, src: src.address, dst: dst.address, ..Plan::empty(rank, size) };
        if self.src.is_none() && plan.sends() && self.definition().in_place == InPlace::Never {
            return Err(Error::invalid("it can't be done in place, and needs a source"));
        }
        // The buffer that this rank uses stands in for one that it doesn't, which then passes every check.
        if !plan.sends() {
            src = dst;
        } else if !plan.writes() {
            dst = src;
        }

        let device = DeviceArrays::of(src.place, dst.place);
        if device.is_some() {
            // Views of one device region can overlap, which borrowed host buffers never do.
            let uses_both = self.src.is_some() && plan.sends() && plan.writes();
            if uses_both && self.overlap(&src, &dst) {
                return Err(Error::invalid("the source and the destination overlap"));
            }
            call.memory = MemoryKind::Device;
        } else if src.place != Place::Host || dst.place != Place::Host {
            return Err(wrong_places(src.place, dst.place));
        }
        self.check_orders(&src, &dst)?;

        // The ranks compare the layout of the buffer that holds one block. With a root, that is the only one that every
        // rank has. With none, the other buffer is compared if the order of this one doesn't matter.
        let one_block = if pattern.personal { dst } else { src };
        let other = if pattern.personal { src } else { dst };
        let compared =
            if one_block.order_matters() || self.root.is_some() { one_block } else { other };
        let mut terms = Terms::FLAT;
        if compared.order_matters() {
            terms = Terms::Shape(compared.shape);
            call.order = compared.order;
            call.digest = digest(compared.shape) as u32;
        }
        Ok(Work { plan, device, terms })
    }

    fn overlap(&self, src: &Raw, dst: &Raw) -> bool {
        let end = |raw: &Raw| raw.address.wrapping_add(raw.len * self.element.size());
        src.address.max(dst.address) < end(src).min(end(dst))
    }

    /// Checks that this rank's source and destination are in one memory order, and that it is known where it matters.
    #[inline]
    fn check_orders(&self, src: &Raw, dst: &Raw) -> Result<()> {
        if src.is_order_guessed || dst.is_order_guessed {
            // The ranks compare shapes and orders, so a guess does no harm between arrays of one shape.
            let is_harmless = self.definition().is_elementwise() && src.shape == dst.shape;
            if !is_harmless {
                src.expect_known_order()?;
                dst.expect_known_order()?;
            }
        }
        if src.order_matters() && dst.order_matters() && src.order != dst.order {
            return Err(Error::invalid(format!(
                "the source is in {} order, the destination in {} order",
                src.order, dst.order
            )));
        }
        Ok(())
    }

    /// The error for buffers that don't hold so many `outgoing` and `incoming` blocks.
    #[cold]
    fn wrong_lengths(&self, outgoing: usize, incoming: usize) -> Error {
        let element = self.element;
        let dst_len = self.dst.len;
        let Some(Raw { len: src_len, .. }) = self.src else {
            return Error::invalid(format!(
                "{dst_len} x {element} can't be cut into {incoming} equal parts, one for each rank"
            ));
        };
        let rule = match (outgoing, incoming) {
            (1, 1) => "they must be equally long".into(),
            (1, ranks) => format!("on {ranks} ranks the destination must be {ranks} times as long"),
            (ranks, 1) => format!("on {ranks} ranks the source must be {ranks} times as long"),
            (ranks, _) => format!("on {ranks} ranks they must be the same multiple of {ranks}"),
        };
        Error::invalid(format!(
            "the source holds {src_len} x {element} and the destination {dst_len}; {rule}"
        ))
    }
}

/// The error for a source and a destination that are not both on the host, nor both on one GPU.
#[cold]
fn wrong_places(src: Place, dst: Place) -> Error {
    let words = |place| match place {
        Place::Host => Ok("on the host".to_string()),
        Place::Device { ordinal, .. } => Ok(format!("on GPU {ordinal}")),
        other => Err(other.unusable()),
    };
    match (words(src), words(dst)) {
        (Ok(src), Ok(dst)) => Error::invalid(format!(
            "the source is {src} and the destination {dst}; they must be in one place"
        )),
        (Err(error), _) | (_, Err(error)) => error,
    }
}
