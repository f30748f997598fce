//! The collectives whose receivers don't know the counts.
//!
//! They take two passes. In the first, each rank hears the length of its part from every sender, and the longest part of
//! all, which sets the rounds. It then allocates, and the second pass moves the data. Between nodes, a sparse exchange
//! routes its lengths in `log P` rounds instead, so that no two ranks talk unless they have to.

use allcomm_types::plan::{Pattern, Plan, Ranks, Span, Varying};
use allcomm_types::{ElementType, Op, Order, Reduction, Result};

use super::calls::Engine;
use super::varying::compare_rows;
use crate::model::buffer::Raw;
use crate::model::call::Call;
use crate::model::describe::{Arguments, Work};
use crate::model::outcome::Outcome;
use crate::model::parts::{Parts, Tables};
use crate::model::route::Route;
use crate::model::rows::KeyRange;
use crate::progress::sparse::KeyRanges;

/// How a source is cut.
#[derive(Clone, Copy)]
pub enum Sent<'a> {
    /// Every receiver gets all of it.
    Whole,
    /// Each rank gets its part.
    Parts(Parts<'a>),
    /// These ranks get so many elements, in turn.
    Sparse(&'a [(usize, usize)]),
}

/// Gives the address of room for so many elements, where the source is and on its stream.
pub type Allocate<'a> = &'a mut dyn FnMut(usize) -> Result<*mut u8>;

/// What a sender tells a receiver: the bytes of its part, those of the sender's longest, and the two words of the
/// sender's [`KeyRange`]. All but the first are of use only as the greatest of all ranks'.
type Summary = [u64; 4];

/// Returns the number of elements from each sender, or nothing on a rank that doesn't receive. The arguments'
/// destination is not looked at.
pub(crate) fn perform(
    engine: &mut Engine,
    arguments: &Arguments,
    sent: Sent,
    allocate: Allocate,
) -> Result<Vec<usize>> {
    let src = arguments.src.expect("it has a source");
    let size = arguments.element.size();
    let arguments = Arguments { dst: Raw::flat(src.address, 0, src.place), ..*arguments };
    let mut call = arguments.call();
    let mut tables = std::mem::take(&mut engine.tables);
    let work =
        arguments.locate(&mut call, engine.comm().rank, engine.comm().size()).and_then(|work| {
            match sent {
                Sent::Whole => tables.fill(&arguments, &work.plan, [None, None]),
                Sent::Parts(parts) => tables.fill(&arguments, &work.plan, [Some(parts), None]),
                Sent::Sparse(parts) => tables.fill_sparse(parts, src.len, (work.plan.size, size)),
            }
            .map(|()| work)
        });
    // With no count in the header, only this shows that two types with one hash differ in size.
    let call = Call { digest: size as u32, order: Order::C, ..call };
    let outcome = engine.perform(&call, |engine| {
        let Ok(work) = work else { return engine.run(&call, work).map(|()| Vec::new()) };
        let routes = matches!(sent, Sent::Sparse(_)) && !engine.host().is_on(Route::Shm);
        let longest = hear_lengths(engine, &mut tables, (&call, &work.plan), src, routes)?;
        let incoming = &tables.incoming;
        let plan = work.plan;
        let total =
            incoming.iter().fold(0usize, |total, span| total.saturating_add(span.len)) / size;
        let dst = if plan.receives() { allocate(total) } else { Ok(plan.dst) };
        // Equal parts can take the routes' own algorithms, where all ranks know that they are.
        let is_even = !plan.pattern.personal && incoming.iter().all(|span| span.len == longest);
        let varying = (!is_even).then_some(Varying { outgoing: &tables.outgoing, incoming });
        engine.run(
            &call,
            dst.map(|dst| Work { plan: Plan { block: longest, varying, dst, ..plan }, ..work }),
        )?;
        Ok(incoming.iter().filter(|_| plan.receives()).map(|span| span.len / size).collect())
    });
    engine.tables = tables;
    outcome
}

/// The first pass. It makes the incoming spans, and returns the bytes of the longest part.
fn hear_lengths(
    engine: &mut Engine,
    Tables { outgoing, incoming, summaries, .. }: &mut Tables,
    (call, plan): (&Call, &Plan),
    source: Raw,
    routes: bool,
) -> Outcome<usize> {
    let rank = plan.rank;
    let size = plan.size;
    let longest = outgoing.iter().map(|span| span.len as u64).max().unwrap_or(0);
    let arrays = [Some(source), None];
    let [high, low] = KeyRange::of(&arrays).0.map(u64::from);
    let (pattern, told, heard) = match plan.pattern.personal {
        _ if routes => (Pattern::all_reduce(Reduction::new(ElementType::U64, Op::Max)?), 1, 1),
        true => (Pattern::ALL_TO_ALL, size, size),
        false => (Pattern::ALL_GATHER, 1, size),
    };
    summaries.resize((told + heard) * 4, 0);
    let (ours, theirs) = summaries.as_chunks_mut().0.split_at_mut(told);
    for (to, summary) in ours.iter_mut().enumerate() {
        *summary = [outgoing.get(to).map_or(0, |span| span.len as u64), longest, high, low];
    }
    let src = ours.as_ptr().cast();
    let dst = theirs.as_mut_ptr().cast();
    let block = size_of::<Summary>();
    engine.run(
        call,
        Ok(Work::on_host(Plan { pattern, src, dst, block, ..Plan::empty(rank, size) })),
    )?;
    let greatest =
        |word: usize| theirs.iter().map(|summary: &Summary| summary[word]).max().unwrap_or(0);
    if !KeyRange([greatest(2) as u32, greatest(3) as u32]).is_one_key() {
        compare_rows(engine.team(), &arrays)?;
    }
    incoming.clear();
    let span = |summary: &Summary| Span { at: 0, len: summary[0] as usize };
    match plan.pattern.from {
        _ if routes => {
            let parts = outgoing.iter().enumerate().filter(|(_, span)| span.len > 0);
            let records = parts.map(|(to, span)| [to, rank, span.len]).collect();
            let team = engine.team();
            incoming.resize(size, Span::default());
            for [_, from, len] in
                KeyRanges::of_ranks(team).route(team, records, |record: &[usize; 3]| record[0])?
            {
                incoming[from].len = len;
            }
        }
        Ranks::All => incoming.extend(theirs.iter().map(span)),
        Ranks::Only(root) => incoming.push(span(&theirs[root])),
    }
    incoming.iter_mut().fold(0usize, |at, span| {
        span.at = at;
        at.saturating_add(span.len)
    });
    Ok(greatest(1) as usize)
}
