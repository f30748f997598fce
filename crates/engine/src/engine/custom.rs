//! All-reduces whose operator no route has: a program's closure, or a minimum or maximum with its rank.
//!
//! The routes only move the data. A short array is gathered, and every rank folds all of it. A long one goes in windows,
//! each of which is cut into a *share* for each rank: an all-to-all gives each rank its share of every rank's window, and
//! an all-gather hands round the shares' results. A closure's panic is carried by the header of the run that follows its
//! fold.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};

use allcomm_reduce::{AddressList, Stores, copy, locate_extremes};
use allcomm_types::plan::{Pattern, Plan, Span};
use allcomm_types::{Datatype, Error, Result};

use super::calls::Engine;
use super::reentry::InsideCall;
use super::started::CompositeBody;
use crate::model::call::Call;
use crate::model::describe::{Arguments, Described, Work};
use crate::model::outcome::Outcome;
use crate::model::parts::Tables;
use crate::model::route::Route;

/// The bytes in a share: with one from every rank, a fold stays in the core's own cache.
const SHARE: usize = 32 << 10;

/// Up to this many bytes of all ranks together are gathered. That saves a run, and between nodes they piggyback.
const GATHERED: usize = 16 << 10;

/// The same limit for a closure in one node, which gains less, since it takes a second run either way.
const GATHERED_FOR_CLOSURE: usize = 2 << 10;

/// Writes the fold of so many elements at each source, in their order, to a destination that is none of them. None of
/// the addresses need be aligned.
pub type Closure<'a> = dyn Fn(&[*const u8], *mut u8, usize) + 'a;

/// What combines the ranks' elements.
#[derive(Clone, Copy)]
pub enum Operator<'a> {
    /// A function of the program's, which may panic.
    Closure(&'a Closure<'a>),
    /// The call's own operator, which also gives the first rank that has each result.
    WithRanks {
        /// Where those ranks are written.
        address: *mut usize,
        /// How many ranks there is room for.
        len: usize,
    },
}

/// An [`Operator`] that a started call can keep.
pub enum OwnedOperator {
    /// A function of the program's, which may panic.
    Closure(Box<Closure<'static>>),
    /// The call's own operator, which also gives the first rank that has each result.
    WithRanks {
        /// Where those ranks are written.
        address: *mut usize,
        /// How many ranks there is room for.
        len: usize,
    },
}

impl OwnedOperator {
    fn borrow(&self) -> Operator<'_> {
        match *self {
            Self::Closure(ref closure) => Operator::Closure(closure),
            Self::WithRanks { address, len } => Operator::WithRanks { address, len },
        }
    }
}

/// Makes a blocking call.
///
/// # Safety
/// The buffers are valid and not strided, the operator's ranks can be written, and its closure is safe to call as
/// [`Closure`] describes.
pub(crate) unsafe fn perform(
    engine: &mut Engine,
    arguments: &Arguments,
    operator: Operator,
) -> Result<()> {
    let Described { call, work } =
        describe(arguments, operator, engine.comm().rank, engine.comm().size());
    // SAFETY: the work was just described, and the caller has promised the rest.
    unsafe { perform_described(engine, &call, work, operator) }
}

/// Describes a call that is being started on `rank` of `size`, and gives the steps that make it later.
///
/// # Safety
/// Until the call is over, the buffers are valid and not strided, the operator's ranks can be written, and its closure is
/// safe to call as [`Closure`] describes.
pub(crate) unsafe fn start<'a>(
    arguments: &Arguments<'a>,
    operator: OwnedOperator,
    rank: usize,
    size: usize,
) -> (Described<'a>, CompositeBody) {
    let described = describe(arguments, operator.borrow(), rank, size);
    let steps: CompositeBody = Box::new(move |engine, call, work| {
        // SAFETY: the steps get the work that was described with this operator, and the caller has promised the rest.
        unsafe { perform_described(engine, call, work, operator.borrow()) }
    });
    (described, steps)
}

fn describe<'a>(
    arguments: &Arguments<'a>,
    operator: Operator,
    rank: usize,
    size: usize,
) -> Described<'a> {
    let Described { call, work } = arguments.describe(rank, size);
    let work = work.and_then(|work| {
        if work.device.is_some() {
            return Err(Error::invalid("it takes host arrays, and these are on a GPU"));
        }
        if let Operator::WithRanks { len, .. } = operator {
            if len as u64 != call.count {
                return Err(Error::invalid(format!(
                    "the source holds {} x {} and the list of ranks {len}; they must be equally long",
                    call.count, arguments.element
                )));
            }
            // The list of ranks is flat, so the sequence of the arrays' elements matters.
            if let Some(src) = &arguments.src {
                src.expect_known_order()?;
            }
            arguments.dst.expect_known_order()?;
        }
        Ok(work)
    });
    Described { call, work }
}

/// # Safety
/// `call` and `work` were described with this `operator`. Its ranks can be written, and its closure is safe to call as
/// [`Closure`] describes.
unsafe fn perform_described(
    engine: &mut Engine,
    call: &Call,
    work: Result<Work>,
    operator: Operator,
) -> Result<()> {
    let _inside = InsideCall::of(&engine.member);
    let outcome = engine.perform(call, |engine| {
        let Ok(work) = work else { return engine.run(call, work) };
        let element = call.element.expect("the call has arrays");
        let reduce = CustomReduce { call, element, operator, work };
        engine.with_tables(|engine, tables| {
            if work.plan.block <= most_gathered(engine, operator) / work.plan.size {
                reduce.gathered(engine, &mut tables.sources)
            } else {
                reduce.in_windows(engine, tables)
            }
        })?;
        engine.count_as(work.plan.block);
        Ok(())
    });
    engine.scratch.trim_host();
    outcome
}

/// The most bytes of all ranks together that are gathered.
fn most_gathered(engine: &Engine, operator: Operator) -> usize {
    let most = match operator {
        Operator::Closure(_) if engine.host().is_on(Route::Shm) => GATHERED_FOR_CLOSURE,
        _ => GATHERED,
    };
    engine.member.settings.chunk_size.map_or(most, |chunk| chunk.min(most))
}

/// Some consecutive elements of the arrays, which are cut into a share for each rank.
struct Window {
    elements: Range<usize>,
    /// The elements in a share. In the last window, the last shares may be shorter or empty.
    share_len: usize,
    ranks: usize,
}

impl Window {
    fn has_equal_shares(&self) -> bool {
        self.elements.len() == self.ranks * self.share_len
    }

    /// The elements of the arrays that `rank` folds.
    fn share(&self, rank: usize) -> Range<usize> {
        let start = (self.elements.start + rank * self.share_len).min(self.elements.end);
        start..(start + self.share_len).min(self.elements.end)
    }

    /// Where the share of `rank` lies in this window of an array, in bytes.
    fn span(&self, rank: usize, element_size: usize) -> Span {
        let share = self.share(rank);
        Span {
            at: (share.start - self.elements.start) * element_size,
            len: share.len() * element_size,
        }
    }
}

/// A checked call. Only [`perform_described`] makes one, so its operator is as that function's caller has promised.
struct CustomReduce<'a> {
    call: &'a Call,
    element: Datatype,
    operator: Operator<'a>,
    work: Work<'a>,
}

impl CustomReduce<'_> {
    /// Gathers all ranks' arrays, and folds all elements.
    fn gathered(&self, engine: &mut Engine, list: &mut AddressList) -> Outcome<()> {
        let Plan { block, size, dst, .. } = self.work.plan;
        // There is room for each rank's block, and for a result.
        let scratch = match engine.scratch.on_host((size + 1) * block) {
            Ok(scratch) => scratch,
            Err(error) => return engine.run(self.call, Err(error)),
        };
        let plan = Plan { pattern: Pattern::ALL_GATHER, dst: scratch, ..self.work.plan };
        engine.run(self.call, Ok(Work { plan, ..self.work }))?;
        let operands = self.operands(list, scratch, block);
        let elements = 0..self.call.count as usize;
        if let Operator::WithRanks { .. } = self.operator {
            // SAFETY: each operand is a rank's block, and the destination of a valid plan holds one.
            return Ok(unsafe { self.combine(operands, dst, elements) }?);
        }
        // A closure may panic on some ranks, so no rank writes its destination until all have their results.
        let result = scratch.wrapping_add(size * block);
        // SAFETY: each operand is a rank's block, and the scratch memory has room for one more after them.
        let folded = unsafe { self.combine(operands, result, elements) };
        engine.agree(self.call, folded, &"")?;
        // SAFETY: the result is a block in scratch memory, and the destination of a valid plan holds one.
        unsafe { copy(result, dst, block, Stores::Cached) };
        Ok(())
    }

    /// Has each rank fold its share of each window.
    fn in_windows(&self, engine: &mut Engine, tables: &mut Tables) -> Outcome<()> {
        let Plan { rank, size: ranks, dst, .. } = self.work.plan;
        let element_size = self.element.size();
        let len = self.call.count as usize;
        let share_bytes = engine.member.settings.chunk_size.map_or(SHARE, |chunk| chunk / ranks);
        let share_len = (share_bytes / element_size).clamp(1, len.div_ceil(ranks));
        let scratch = match engine.scratch.on_host(ranks * share_len * element_size) {
            Ok(scratch) => scratch,
            Err(error) => return engine.run(self.call, Err(error)),
        };
        for start in (0..len).step_by(ranks * share_len) {
            let window =
                Window { elements: start..len.min(start + ranks * share_len), share_len, ranks };
            self.collect_operands(engine, tables, &window, scratch)?;

            let share = window.share(rank);
            let operands = self.operands(&mut tables.sources, scratch, share_len * element_size);
            // SAFETY: each operand is this share of a rank's source, and the share lies in the destination.
            let folded = unsafe {
                self.combine(operands, dst.wrapping_add(share.start * element_size), share)
            };
            if let Err(error) = folded {
                return engine.run(self.call, Err(error));
            }

            self.hand_round(engine, tables, &window, dst, element_size)?;
            if let Operator::WithRanks { address, .. } = self.operator {
                self.hand_round(engine, tables, &window, address.cast(), size_of::<usize>())?;
            }
        }
        Ok(())
    }

    /// Brings this rank's share of every rank's `window` to `scratch`, which has room for so many whole shares.
    fn collect_operands(
        &self,
        engine: &mut Engine,
        tables: &mut Tables,
        window: &Window,
        scratch: *mut u8,
    ) -> Outcome<()> {
        let element_size = self.element.size();
        let block = window.share_len * element_size;
        let mut plan = Plan {
            pattern: Pattern::ALL_TO_ALL,
            block,
            src: self.work.plan.src.wrapping_add(window.elements.start * element_size),
            dst: scratch,
            ..self.work.plan
        };
        if !window.has_equal_shares() {
            let len = window.span(plan.rank, element_size).len;
            tables.outgoing.clear();
            tables.outgoing.extend((0..plan.size).map(|to| window.span(to, element_size)));
            tables.incoming.clear();
            tables.incoming.extend((0..plan.size).map(|from| Span { at: from * block, len }));
            plan = tables.cut_into(plan);
        }
        engine.run(self.call, Ok(Work { plan, ..self.work }))
    }

    /// Gives every rank all shares of a `window` of the `array`, in which each has written its own.
    fn hand_round(
        &self,
        engine: &mut Engine,
        tables: &mut Tables,
        window: &Window,
        array: *mut u8,
        element_size: usize,
    ) -> Outcome<()> {
        let own = window.span(self.work.plan.rank, element_size);
        let dst = array.wrapping_add(window.elements.start * element_size);
        let mut plan = Plan {
            pattern: Pattern::ALL_GATHER,
            block: window.share_len * element_size,
            src: dst.wrapping_add(own.at),
            dst,
            ..self.work.plan
        };
        if !window.has_equal_shares() {
            tables.outgoing.clear();
            tables.outgoing.push(Span { at: 0, len: own.len });
            tables.incoming.clear();
            tables.incoming.extend((0..plan.size).map(|from| window.span(from, element_size)));
            plan = tables.cut_into(plan);
        }
        engine.run(self.call, Ok(Work::on_host(plan)))
    }

    /// The address of each rank's operand. They lie `stride` bytes apart, from the `first` on.
    fn operands<'l>(
        &self,
        list: &'l mut AddressList,
        first: *const u8,
        stride: usize,
    ) -> &'l [*const u8] {
        list.of((0..self.work.plan.size).map(|rank| first.wrapping_add(rank * stride)))
    }

    /// Folds the `operands` into `dst`. They hold these `elements` of the call's arrays.
    ///
    /// # Safety
    /// Each operand is that many elements in scratch memory, and as many can be written at `dst`, apart from them.
    unsafe fn combine(
        &self,
        operands: &[*const u8],
        dst: *mut u8,
        elements: Range<usize>,
    ) -> Result<()> {
        let len = elements.len();
        match self.operator {
            Operator::WithRanks { address, .. } => {
                let reduction = self.work.plan.pattern.fold.expect("the call has an operator");
                // SAFETY: the caller has promised the operands and `dst`, and the list has a rank's place for each
                // element of the arrays.
                unsafe {
                    locate_extremes(reduction, operands, dst, address.add(elements.start), len);
                }
                Ok(())
            }
            Operator::Closure(closure) => {
                for operand in operands {
                    // SAFETY: the caller has promised so many elements in scratch memory, which may be written.
                    unsafe { self.element.repair(operand.cast_mut(), len) };
                }
                let folded = panic::catch_unwind(AssertUnwindSafe(|| closure(operands, dst, len)));
                folded.map_err(|payload| operator_panicked(&*payload))
            }
        }
    }
}

#[cold]
fn operator_panicked(payload: &(dyn Any + Send)) -> Error {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let literal = payload.downcast_ref::<&str>().copied();
    let message = formatted.or(literal).unwrap_or("with no message");
    Error::invalid(format!("the operator panicked: {message}"))
}
