//! The collectives whose parts differ in length.
//!
//! They take two passes. In the first, the ranks combine the keys of their rows, their longest parts,
//! which set the rounds, and a checksum. A rank adds a hash of (sender, receiver, length) for each part
//! that it sends and subtracts one for each that it expects, so the total is zero if all pairs agree.

use allcomm_types::plan::{Pattern, Plan, Span, Varying};
use allcomm_types::{ElementType, Error, ErrorKind, Op, Order, Reduction, Result};
use bytemuck::{Pod, Zeroable};

use super::calls::Engine;
use crate::model::buffer::Raw;
use crate::model::call::Call;
use crate::model::describe::{Arguments, Work};
use crate::model::outcome::{Outcome, Stop};
use crate::model::parts::{Parts, Tables};
use crate::model::rows::{self, KeyRange, Sketch};
use crate::progress::team::Team;

/// Up to this many ranks, one all-gather of their summaries is quicker than two all-reduces.
const MOST_GATHERED: usize = 32;

/// What a rank tells the others. In shared memory, its 32 bytes fit the cache line of the call's header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Summary {
    checksum: u64,
    /// The bytes of its longest part.
    longest: u64,
    /// One if its source has rows, and else zero.
    sends_rows: u64,
    keys: KeyRange,
}

impl Summary {
    fn join(self, other: &Self) -> Self {
        Self {
            checksum: self.checksum.wrapping_add(other.checksum),
            longest: self.longest.max(other.longest),
            sends_rows: self.sends_rows.max(other.sends_rows),
            keys: self.keys.join(other.keys),
        }
    }
}

/// A rank's source and its destination, where it uses them.
pub(super) type Arrays<'a> = [Option<Raw<'a>>; 2];

/// The `parts` are those of the source and of the destination, where those have any.
pub(crate) fn perform(
    engine: &mut Engine,
    arguments: &Arguments,
    parts: [Option<Parts>; 2],
) -> Result<()> {
    let mut call = arguments.call();
    let mut tables = std::mem::take(&mut engine.tables);
    let mut arrays = [None; 2];
    let located = arguments.locate(&mut call, engine.comm().rank, engine.comm().size());
    let work = located.and_then(|work| {
        tables.fill(arguments, &work.plan, parts)?;
        let src = arguments.src.filter(|_| work.plan.sends());
        let dst = Some(arguments.dst).filter(|_| work.plan.receives());
        if let (Some(src), Some(dst)) = (src.filter(rows::has_rows), dst.filter(rows::has_rows)) {
            let size = arguments.element.size();
            rows::check_whole_rows("source", &src, &tables.outgoing, size)?;
            rows::check_whole_rows("destination", &dst, &tables.incoming, size)?;
        }
        arrays = [src, dst];
        Ok(work)
    });
    // Shapes may differ, and with them whether a rank's order matters at all.
    let call = Call { digest: 0, order: Order::C, ..call };
    let outcome = engine.perform(&call, |engine| run(engine, &mut tables, &call, &arrays, work));
    engine.tables = tables;
    outcome
}

fn run(
    engine: &mut Engine,
    tables: &mut Tables,
    call: &Call,
    arrays: &Arrays,
    work: Result<Work>,
) -> Outcome<()> {
    let varying = Some(Varying { outgoing: &tables.outgoing, incoming: &tables.incoming });
    let work = work.map(|work| Work { plan: Plan { varying, ..work.plan }, ..work });
    let [checksum, longest] = work.as_ref().map_or([0; 2], |work| summarize(&work.plan));
    let sends_rows = u64::from(arrays[0].as_ref().is_some_and(rows::has_rows));
    let ours = Summary { checksum, longest, sends_rows, keys: KeyRange::of(arrays) };
    let local = work.as_ref().map(drop).map_err(Error::clone);
    let Summary { checksum, longest, sends_rows, keys } =
        combine(engine, (call, local), ours, &mut tables.summaries)?;
    let mut work = work?;
    if keys.has_both_orders() || (sends_rows != 0 && !keys.is_one_key()) {
        compare_rows(engine.team(), arrays)?;
    }
    if checksum != 0 {
        return Err(Stop::Refused(find_pair(engine.team(), call, &work.plan)?));
    }
    work.plan.block = longest as usize;
    engine.run(call, Ok(work))
}

/// [Joins](Summary::join) all ranks' summaries. A rank that has a `local` error refuses the call.
fn combine(
    engine: &mut Engine,
    (call, local): (&Call, Result<()>),
    ours: Summary,
    all: &mut Vec<u64>,
) -> Outcome<Summary> {
    let place = Plan::empty(engine.comm().rank, engine.comm().size());
    if place.size > MOST_GATHERED {
        let mut sum = [ours.checksum];
        let [high, low] = ours.keys.0.map(u64::from);
        let mut greatest = [ours.longest, ours.sends_rows, high, low];
        for (op, words) in [(Op::Sum, &mut sum[..]), (Op::Max, &mut greatest[..])] {
            let pattern = Pattern::all_reduce(Reduction::new(ElementType::U64, op)?);
            let dst = words.as_mut_ptr().cast();
            let plan = Plan { pattern, block: size_of_val(words), src: dst, dst, ..place };
            engine.run(call, local.clone().map(|()| Work::on_host(plan)))?;
        }
        let [longest, sends_rows, high, low] = greatest;
        let keys = KeyRange([high as u32, low as u32]);
        return Ok(Summary { checksum: sum[0], longest, sends_rows, keys });
    }
    all.resize(size_of::<Summary>() / size_of::<u64>() * place.size, 0);
    let plan = Plan {
        block: size_of::<Summary>(),
        src: (&raw const ours).cast(),
        dst: all.as_mut_ptr().cast(),
        ..place
    };
    engine.run(call, local.map(|()| Work::on_host(plan)))?;
    Ok(bytemuck::cast_slice(all).iter().fold(Summary::zeroed(), Summary::join))
}

/// Refuses the call on all ranks unless their arrays line up. It is for calls in which the keys differ, which is rare.
#[cold]
pub(super) fn compare_rows(team: Team, arrays: &Arrays) -> Outcome<()> {
    let sketches = team.all_gather(arrays.map(Sketch::of))?;
    rows::compare(&sketches).map_err(Stop::Refused)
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
    let mut checksum = 0u64;
    let mut longest = 0;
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
    let sent = sent / element.size();
    let expected = expected / element.size();
    let message = format!(
        "rank {from} sends {sent} x {element} to rank {to}, which expects {expected}; senders and \
         receivers must give the same counts"
    );
    let blamed = std::collections::BTreeSet::from([from, to]);
    Ok(Error::new(ErrorKind::Mismatch, message).blaming(blamed))
}
