//! The collectives whose parts differ in length.
//!
//! They take two passes. In the first, the ranks gather each one's memory order, its longest part,
//! which sets the rounds, and a checksum. A rank adds a hash of (sender, receiver, length) for each part
//! that it sends and subtracts one for each that it expects, so the total is zero if all pairs agree.

use allcomm_types::plan::{Plan, Span, Varying};
use allcomm_types::{Error, ErrorKind, Order, Result};

use super::calls::Engine;
use crate::model::buffer::{Place, Raw};
use crate::model::call::{Call, Collective};
use crate::model::describe::{Arguments, Work};
use crate::model::outcome::{Outcome, Stop};
use crate::model::parts::{Parts, Tables};
use crate::progress::team::Team;

/// The `parts` are those of the source and of the destination, where those have any.
pub(crate) fn perform(
    engine: &mut Engine,
    arguments: &Arguments,
    parts: [Option<Parts>; 2],
) -> Result<()> {
    let (mut call, mut tables) = (arguments.call(), std::mem::take(&mut engine.tables));
    let work = (arguments.locate(&mut call, engine.comm().rank, engine.comm().size()))
        .and_then(|work| tables.fill(arguments, &work.plan, parts).map(|()| work));
    // Shapes may differ, and with them whether a rank's order matters at all.
    let order = (call.digest != 0).then_some(call.order);
    let call = Call { digest: 0, order: Order::C, ..call };
    let outcome = engine.perform(&call, |engine| run(engine, &mut tables, &call, order, work));
    engine.tables = tables;
    outcome
}

fn run(
    engine: &mut Engine,
    tables: &mut Tables,
    call: &Call,
    order: Option<Order>,
    work: Result<Work>,
) -> Outcome<()> {
    let (rank, size) = (engine.comm().rank, engine.comm().size());
    let varying = Some(Varying { outgoing: &tables.outgoing, incoming: &tables.incoming });
    let work = work.map(|work| Work { plan: Plan { varying, ..work.plan }, ..work });
    let [checksum, longest] = work.as_ref().map_or([0; 2], |work| summarize(&work.plan));
    let mine = [checksum, longest, order.map_or(u64::MAX, |order| order as u64)];
    tables.summaries.resize(3 * size, 0);
    let all = Raw::flat(tables.summaries.as_mut_ptr(), 3 * size, Place::Host);
    let gather = Arguments::new::<u64>(
        Collective::AllGather,
        Some(Raw::flat(mine.as_ptr(), 3, Place::Host)),
        all,
    );
    let first = work.clone().and_then(|_| gather.uniform(&mut gather.call(), rank, size));
    engine.run(call, first)?;

    let (mut work, summaries) = (work?, tables.summaries.as_chunks::<3>().0);
    let first_in = |order: Order| summaries.iter().position(|summary| summary[2] == order as u64);
    if let (Some(c), Some(fortran)) = (first_in(Order::C), first_in(Order::Fortran)) {
        return Err(mixed_orders(c, fortran));
    }
    if summaries.iter().fold(0u64, |total, summary| total.wrapping_add(summary[0])) != 0 {
        return Err(Stop::Refused(find_pair(engine.team(), call, &work.plan)?));
    }
    work.plan.block = summaries.iter().map(|summary| summary[1] as usize).fold(0, usize::max);
    engine.run(call, Ok(work))
}

/// The refusal of a call in which these two ranks pass those orders.
#[cold]
pub(super) fn mixed_orders(c: usize, fortran: usize) -> Stop {
    let message = format!(
        "rank {c} passed C order, rank {fortran} Fortran order; all ranks must pass the same"
    );
    Stop::Refused(
        Error::new(ErrorKind::Mismatch, message).blaming([c.min(fortran), c.max(fortran)]),
    )
}

/// This rank's checksum, and its longest outgoing part.
fn summarize(plan: &Plan) -> [u64; 2] {
    // The finaliser of SplitMix64. It is a bijection, so a single wrong length always shows.
    let mix = |x: u64| {
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    };
    let hash = |from: usize, to: usize, span: Span| {
        mix(mix(!((from as u64) << 32 | to as u64)) ^ span.len as u64)
    };
    let (mut checksum, mut longest) = (0u64, 0);
    for to in plan.receivers().filter(|_| plan.sends()) {
        checksum = checksum.wrapping_add(hash(plan.rank, to, plan.outgoing(to)));
        longest = longest.max(plan.outgoing(to).len);
    }
    for from in plan.senders().filter(|_| plan.receives()) {
        checksum = checksum.wrapping_sub(hash(from, plan.rank, plan.incoming(from)));
    }
    [checksum, longest as u64]
}

/// The error that names the first sender and receiver that disagree.
#[cold]
fn find_pair(team: Team, call: &Call, plan: &Plan) -> Result<Error> {
    let element = call.element.expect("the call has arrays");
    let sends = |to| plan.sends() && plan.receivers().contains(&to);
    let lengths = (0..plan.size).map(|to| if sends(to) { plan.outgoing(to).len } else { 0 });
    let offered = team.all_to_all(&lengths.collect::<Vec<_>>())?;
    let mut pairs = (plan.senders().filter(|_| plan.receives()))
        .map(|from| [from, offered[from], plan.incoming(from).len]);
    let differs = |pair: &[usize; 3]| pair[1] != pair[2];
    let found = team.all_gather(pairs.find(differs).unwrap_or_default())?;
    let to = found.iter().position(differs).expect("equal lengths cancel");
    let [from, sent, expected] = found[to];
    let (sent, expected) = (sent / element.size(), expected / element.size());
    let message = format!(
        "rank {from} sends {sent} x {element} to rank {to}, which expects {expected}; senders and \
         receivers must give the same counts"
    );
    let blamed = std::collections::BTreeSet::from([from, to]);
    Ok(Error::new(ErrorKind::Mismatch, message).blaming(blamed))
}
