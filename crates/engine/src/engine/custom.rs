//! All-reduces whose operator no route has: a program's closure, or a minimum or maximum with its rank.
//!
//! The routes only move the data. A short array is gathered, and every rank folds all of it. A long one goes in windows:
//! an all-to-all gives each rank one share of every rank's window, and an all-gather hands round the shares' results.
//! A closure's panic is carried by the header of the run that follows its fold.

use std::panic::{self, AssertUnwindSafe};

use allcomm_reduce::{AddressList, Stores, copy, locate};
use allcomm_types::plan::{Pattern, Plan, Span, Varying};
use allcomm_types::{Datatype, Error, Result};

use super::calls::Engine;
use crate::model::buffer::Raw;
use crate::model::call::Call;
use crate::model::describe::{Arguments, Work};
use crate::model::outcome::Outcome;
use crate::model::parts::Tables;
use crate::model::route::Route;

/// The bytes in a share: with one from every rank, a fold stays in the core's own cache.
const SHARE: usize = 32 << 10;

/// Up to this many bytes of all ranks together are gathered. That saves a run, and between nodes they piggyback.
const GATHERED: usize = 16 << 10;

/// In one node a closure gains less, since it takes a second run either way.
const GATHERED_FOR_CLOSURE: usize = 2 << 10;

/// Writes the fold of so many elements at each source, in their order, to a destination that is none of them. None of
/// the addresses need be aligned.
pub type Closure<'a> = &'a dyn Fn(&[*const u8], *mut u8, usize);

/// What combines the ranks' elements.
#[derive(Clone, Copy)]
pub enum Operator<'a> {
    /// It may panic.
    Closure(Closure<'a>),
    /// The call's own, which also gives the first rank that has each result, in this many places.
    WithRank(*mut usize, usize),
}

/// # Safety
/// The arguments' buffers and the operator's places are valid, and the closure is safe to call as its type describes.
pub(crate) unsafe fn perform(
    engine: &mut Engine,
    arguments: &Arguments,
    operator: Operator,
) -> Result<()> {
    let mut call = arguments.call();
    let work = arguments.uniform(&mut call, engine.comm().rank, engine.comm().size());
    let work = work.and_then(|work| match operator {
        _ if work.device.is_some() => {
            Err(Error::invalid("it takes host arrays, and these are on a GPU"))
        }
        Operator::WithRank(_, len) if len as u64 != call.count => Err(Error::invalid(format!(
            "the source holds {} x {} and the list of ranks {len}; they must be equally long",
            call.count, arguments.element
        ))),
        // The list of ranks is flat.
        Operator::WithRank(..) => {
            arguments.src.iter().try_for_each(Raw::expect_known_order)?;
            arguments.dst.expect_known_order().map(|()| work)
        }
        Operator::Closure(_) => Ok(work),
    });
    let mut tables = std::mem::take(&mut engine.tables);
    let outcome = engine.perform(&call, |engine| {
        let Ok(work) = work else { return engine.run(&call, work) };
        let fold = Fold { call: &call, element: arguments.element, operator, work };
        let most = match operator {
            Operator::Closure(_) if engine.host().is_on(Route::Shm) => GATHERED_FOR_CLOSURE,
            _ => GATHERED,
        };
        let most = engine.member.settings.chunk_size.map_or(most, |chunk| chunk.min(most));
        // SAFETY: the caller's promise.
        unsafe {
            match work.plan.block <= most / work.plan.size {
                true => fold.gathered(engine, &mut tables.sources),
                false => fold.shared(engine, &mut tables),
            }?;
        }
        engine.count_as(work.plan.block);
        Ok(())
    });
    engine.tables = tables;
    engine.scratch.trim();
    outcome
}

/// A checked call. Its methods are safe under the promise made to [`perform`].
struct Fold<'a> {
    call: &'a Call,
    element: Datatype,
    operator: Operator<'a>,
    work: Work<'a>,
}

impl Fold<'_> {
    unsafe fn gathered(&self, engine: &mut Engine, sources: &mut AddressList) -> Outcome<()> {
        let Plan { block, size, dst, .. } = self.work.plan;
        let all = engine.scratch.on_host((size + 1) * block);
        let gather = |dst| Plan { pattern: Pattern::ALL_GATHER, dst, ..self.work.plan };
        engine.run(self.call, all.clone().map(|all| Work { plan: gather(all), ..self.work }))?;
        let all = all?;
        let elements = Span { at: 0, len: self.call.count as usize };
        // SAFETY: the scratch memory has each rank's block, and room for one more.
        unsafe {
            if let Operator::WithRank(..) = self.operator {
                return Ok(self.combine((all, block, sources), dst, elements)?);
            }
            let result = all.add(size * block);
            engine.agree(self.call, self.combine((all, block, sources), result, elements), &"")?;
            copy(result, dst, block, Stores::Cached);
        }
        Ok(())
    }

    unsafe fn shared(&self, engine: &mut Engine, tables: &mut Tables) -> Outcome<()> {
        let Plan { rank, size: ranks, src, dst, .. } = self.work.plan;
        let size = self.element.size();
        let len = self.call.count as usize;
        let chunk = engine.member.settings.chunk_size;
        let share =
            (chunk.map_or(SHARE, |chunk| chunk / ranks) / size).clamp(1, len.div_ceil(ranks));
        let all = engine.scratch.on_host(ranks * share * size);
        let Tables { outgoing, incoming, sources, .. } = tables;
        let results = match self.operator {
            Operator::Closure(_) => [Some((dst, size)), None],
            Operator::WithRank(ranks, _) => {
                [Some((dst, size)), Some((ranks.cast(), size_of::<usize>()))]
            }
        };
        for at in (0..len).step_by(ranks * share) {
            let window = Span { at: 0, len: (ranks * share).min(len - at) };
            let of = |rank| window.clip(Span { at: rank * share, len: share });
            let is_whole = window.len == ranks * share;
            let in_bytes =
                |span: Span, size: usize| Span { at: span.at * size, len: span.len * size };
            let list = |spans: &mut Vec<Span>, span: &dyn Fn(usize) -> Span| {
                spans.clear();
                spans.extend((0..ranks).filter(|_| !is_whole).map(span));
            };
            list(outgoing, &|to| in_bytes(of(to), size));
            list(incoming, &|from| in_bytes(Span { at: from * share, ..of(rank) }, size));
            let scatter = all.clone().map(|all| Plan {
                pattern: Pattern::ALL_TO_ALL,
                block: share * size,
                varying: (!is_whole).then_some(Varying { outgoing, incoming }),
                src: src.wrapping_add(at * size),
                dst: all,
                ..self.work.plan
            });
            engine.run(self.call, scatter.map(|plan| Work { plan, ..self.work }))?;
            let mine = Span { at: at + of(rank).at, ..of(rank) };
            // SAFETY: the scratch memory has this share of each rank's, and the share lies in the destination.
            let folded = unsafe {
                self.combine((all.clone()?, share * size, sources), dst.add(mine.at * size), mine)
            };
            for (first, size) in results.into_iter().flatten() {
                list(incoming, &|from| in_bytes(of(from), size));
                let outgoing = &[Span { at: 0, len: mine.len * size }];
                let gather = Plan {
                    pattern: Pattern::ALL_GATHER,
                    block: share * size,
                    varying: (!is_whole).then_some(Varying { outgoing, incoming }),
                    src: first.wrapping_add(mine.at * size),
                    dst: first.wrapping_add(at * size),
                    ..self.work.plan
                };
                engine.run(self.call, folded.clone().map(|()| Work::on_host(gather)))?;
            }
        }
        Ok(())
    }

    /// Folds the `elements` of the call into `dst`. The ranks' lie `stride` bytes apart from the `first` on.
    unsafe fn combine(
        &self,
        (first, stride, sources): (*mut u8, usize, &mut AddressList),
        dst: *mut u8,
        elements: Span,
    ) -> Result<()> {
        let Plan { size, pattern, .. } = self.work.plan;
        let sources =
            sources.of((0..size).map(|rank| first.wrapping_add(rank * stride).cast_const()));
        match self.operator {
            Operator::WithRank(ranks, _) => {
                let reduction = pattern.fold.expect("the call has an operator");
                // SAFETY: the callers pass addresses of that many elements, and there is a rank's place for each.
                unsafe { locate(reduction, sources, (dst, ranks.add(elements.at)), elements.len) };
                Ok(())
            }
            Operator::Closure(closure) => {
                // SAFETY: the callers pass sources of that many elements, in scratch memory.
                sources
                    .iter()
                    .for_each(|it| unsafe { self.element.repair(it.cast_mut(), elements.len) });
                panic::catch_unwind(AssertUnwindSafe(|| closure(sources, dst, elements.len)))
                    .map_err(|payload| {
                        let text = payload
                            .downcast_ref::<String>()
                            .map(String::as_str)
                            .or(payload.downcast_ref().copied());
                        Error::invalid(format!(
                            "the operator panicked: {}",
                            text.unwrap_or("with no message")
                        ))
                    })
            }
        }
    }
}
