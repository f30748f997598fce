//! The collectives whose receivers don't know the counts.
//!
//! They take two passes. In the first, each rank hears the length of its part from every sender, and the longest part of
//! all, which sets the rounds. It then allocates, and the second pass moves the data. Between nodes, a sparse exchange
//! routes its lengths in `log P` rounds instead, so that no two ranks talk unless they have to.

use allcomm_types::plan::{Pattern, Plan, Span};
use allcomm_types::{ElementType, Error, Op, Order, Reduction, Result};
use bytemuck::{Pod, Zeroable};

use super::calls::Engine;
use super::started::CompositeBody;
use super::varying::compare_rows;
use crate::model::buffer::{OwnedRaw, Raw};
use crate::model::call::Call;
use crate::model::describe::{Arguments, Described, Work};
use crate::model::outcome::Outcome;
use crate::model::parts::{Cuts, Cutter, Parts, Tables};
use crate::model::route::Route;
use crate::model::rows::{KeyRange, UsedArrays};
use crate::progress::sparse;
use crate::progress::team::Team;

/// How a source is cut.
#[derive(Clone, Copy)]
pub enum Sent<'a> {
    /// Every receiver gets all of it.
    Whole,
    /// Each rank gets its part.
    Parts(Parts<'a>),
    /// Each pair is a rank and the number of elements that it gets. Their parts follow each other in the source.
    Sparse(&'a [(usize, usize)]),
}

/// Gives the address of room for so many elements, where the source is and on its stream.
pub type Allocate<'a> = &'a mut dyn FnMut(usize) -> Result<*mut u8>;

/// What takes the result of a started call whose counts are learned. It is used on the thread that runs the call.
pub trait Receiver: Send + 'static {
    /// Gives the address of room on the host for `len` elements. Only a rank that receives is asked.
    fn allocate(&mut self, len: usize) -> Result<*mut u8>;

    /// Takes the number of elements from each sender, once those are in the room, with any bits in them.
    fn finish(self, counts: Vec<usize>) -> Epilogue;
}

/// How a started call goes on once its data has come. All ranks end it in the same way.
pub enum Epilogue {
    /// It is over.
    Complete,
    /// The ranks [check together](crate::raw::Communicator::all_ok) this outcome of their own work on the data.
    AllOk(Result<()>),
}

/// What a sender tells a receiver in the first pass. All but `part` is of use only as the greatest of all ranks'.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SenderSummary {
    /// The bytes of the receiver's part.
    part: u64,
    /// The bytes of the sender's longest part.
    longest: u64,
    /// The two fields of the sender's [`KeyRange`].
    greatest_key: u64,
    flipped_least_key: u64,
}

/// A rank's source, as both passes need it.
#[derive(Clone, Copy)]
struct Source<'a> {
    array: Raw<'a>,
    /// Whether it has parts for only a few ranks.
    is_sparse: bool,
}

impl<'a> Source<'a> {
    fn of(arguments: &Arguments<'a>, sent: Sent) -> Self {
        let array = arguments.src.expect("it has a source");
        Self { array, is_sparse: matches!(sent, Sent::Sparse(_)) }
    }
}

/// Makes a blocking call, and returns the number of elements from each sender, or nothing on a rank that doesn't receive.
/// The source is valid and not strided, and the arguments' destination is not looked at.
pub(crate) fn perform(
    engine: &mut Engine,
    arguments: &Arguments,
    sent: Sent,
    allocate: Allocate,
) -> Result<Vec<usize>> {
    let source = Source::of(arguments, sent);
    engine.with_tables(|engine, tables| {
        let Described { call, work } =
            describe(arguments, sent, tables, engine.comm().rank, engine.comm().size());
        engine.perform(&call, |engine| run(engine, &call, work, tables, source, allocate))
    })
}

/// Does what [`perform`] does, as a step of another call on which the ranks have agreed.
pub(super) fn within_call(
    engine: &mut Engine,
    arguments: &Arguments,
    sent: Sent,
    allocate: Allocate,
) -> Outcome<Vec<usize>> {
    let source = Source::of(arguments, sent);
    engine.with_tables(|engine, tables| {
        let Described { call, work } =
            describe(arguments, sent, tables, engine.comm().rank, engine.comm().size());
        run(engine, &call, work, tables, source, allocate)
    })
}

/// Describes a call that is being started on `rank` of `size`, and gives the steps that make it later.
pub(crate) fn start<'a>(
    arguments: &Arguments<'a>,
    sent: Sent,
    mut receiver: impl Receiver,
    rank: usize,
    size: usize,
) -> (Described<'a>, CompositeBody) {
    let mut tables = Tables::default();
    let mut described = describe(arguments, sent, &mut tables, rank, size);
    // Its result would be allocated on the source's stream, while the program goes on using that.
    if matches!(described.work, Ok(Work { device: Some(_), .. })) {
        described.work = Err(Error::invalid(
            "a started call that allocates its result takes host arrays, and this one is on a GPU; use the blocking \
             form, or start a _varying call",
        ));
    }
    let array = OwnedRaw::new(arguments.src.expect("it has a source"));
    let is_sparse = matches!(sent, Sent::Sparse(_));
    let steps: CompositeBody = Box::new(move |engine, call, work| {
        let source = Source { array: array.as_raw(), is_sparse };
        let allocate = &mut |len| receiver.allocate(len);
        let counts = engine
            .perform(call, |engine| run(engine, call, work, &mut tables, source, allocate))?;
        match receiver.finish(counts) {
            Epilogue::Complete => Ok(()),
            Epilogue::AllOk(local) => engine.all_ok(call.collective, local),
        }
    });
    (described, steps)
}

/// Checks this rank's arguments, and puts the spans of its source's parts in `tables`.
fn describe<'a>(
    arguments: &Arguments<'a>,
    sent: Sent,
    tables: &mut Tables,
    rank: usize,
    size: usize,
) -> Described<'a> {
    let src = arguments.src.expect("it has a source");
    let arguments = Arguments { dst: Raw::flat(src.address, 0, src.place), ..*arguments };
    let element_size = arguments.element.size();
    let mut call = arguments.call();
    let work = arguments.locate(&mut call, rank, size).and_then(|work| {
        let cutter = Cutter { ranks: size, element_size };
        let arrays = arguments.used_arrays(rank);
        match sent {
            Sent::Whole => tables.fill(cutter, &arrays, Cuts::default())?,
            Sent::Parts(parts) => {
                tables.fill(cutter, &arrays, Cuts { source: Some(parts), destination: None })?;
            }
            Sent::Sparse(parts) => tables.fill_sparse(cutter, parts, src.len)?,
        }
        Ok(work)
    });
    // With no count in the header, only this digest shows that two types with one hash differ in size.
    Described { call: Call { digest: element_size as u32, order: Order::C, ..call }, work }
}

/// Makes both passes, and returns the number of elements from each sender.
fn run(
    engine: &mut Engine,
    call: &Call,
    work: Result<Work>,
    tables: &mut Tables,
    source: Source,
    allocate: Allocate,
) -> Outcome<Vec<usize>> {
    // A refusal takes the place of the first pass.
    let Ok(work) = work else { return engine.run(call, work).map(|()| Vec::new()) };
    let element_size = call.element.expect("the call has arrays").size();
    let longest = hear_lengths(engine, call, &work.plan, tables, source)?;
    let mut total = 0usize;
    for part in &mut tables.incoming {
        part.at = total;
        total = total.saturating_add(part.len);
    }

    let mut plan = Plan { block: longest, ..work.plan };
    // Equal parts can take the routes' own algorithms, where all ranks know that they are.
    let are_equal =
        !plan.pattern.personal && tables.incoming.iter().all(|part| part.len == longest);
    if !are_equal {
        plan = tables.cut_into(plan);
    }
    let dst = if plan.receives() { allocate(total / element_size) } else { Ok(plan.dst) };
    engine.run(call, dst.map(|dst| Work { plan: Plan { dst, ..plan }, ..work }))?;
    if !plan.receives() {
        return Ok(Vec::new());
    }
    Ok(tables.incoming.iter().map(|part| part.len / element_size).collect())
}

/// The first pass. It gives `tables` an incoming span with the length of each sender's part, and returns the bytes of the
/// longest part of all.
fn hear_lengths(
    engine: &mut Engine,
    call: &Call,
    plan: &Plan,
    tables: &mut Tables,
    source: Source,
) -> Outcome<usize> {
    let Tables { outgoing, incoming, summaries, .. } = tables;
    let routes_lengths = source.is_sparse && !engine.host().is_on(Route::Shm);
    let pattern = if routes_lengths {
        Pattern::all_reduce(Reduction::new(ElementType::U64, Op::Max)?)
    } else if plan.pattern.personal {
        Pattern::ALL_TO_ALL
    } else {
        Pattern::ALL_GATHER
    };
    let mut exchange =
        Plan { pattern, block: size_of::<SenderSummary>(), ..Plan::empty(plan.rank, plan.size) };
    let offers = exchange.outgoing_blocks() + exchange.incoming_blocks();
    summaries.resize(offers * size_of::<SenderSummary>() / size_of::<u64>(), 0);
    let offers: &mut [SenderSummary] = bytemuck::cast_slice_mut(summaries);
    let (ours, theirs) = offers.split_at_mut(exchange.outgoing_blocks());

    let arrays = UsedArrays { src: Some(source.array), dst: None };
    let keys = KeyRange::of(&arrays);
    let longest = outgoing.iter().map(|part| part.len as u64).max().unwrap_or(0);
    for (to, offer) in ours.iter_mut().enumerate() {
        *offer = SenderSummary {
            part: outgoing.get(to).map_or(0, |part| part.len as u64),
            longest,
            greatest_key: keys.greatest.into(),
            flipped_least_key: keys.flipped_least.into(),
        };
    }
    exchange.src = ours.as_ptr().cast();
    exchange.dst = theirs.as_mut_ptr().cast();
    engine.run(call, Ok(Work::on_host(exchange)))?;

    let greatest = |field: fn(&SenderSummary) -> u64| theirs.iter().map(field).max().unwrap_or(0);
    let all_keys = KeyRange {
        greatest: greatest(|offer| offer.greatest_key) as u32,
        flipped_least: greatest(|offer| offer.flipped_least_key) as u32,
    };
    if !all_keys.is_one_key() {
        compare_rows(engine.team(), &arrays)?;
    }
    incoming.clear();
    if routes_lengths {
        route_lengths(engine.team(), outgoing, incoming)?;
    } else {
        incoming.extend(plan.senders().map(|from| Span { at: 0, len: theirs[from].part as usize }));
    }
    Ok(greatest(|offer| offer.longest) as usize)
}

/// The length of a part that is not empty, on its way to the part's receiver.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AnnouncedLength {
    to: usize,
    from: usize,
    bytes: usize,
}

/// Tells only the ranks that get something of the `outgoing` parts, and fills `incoming` with a length for each rank.
fn route_lengths(team: Team, outgoing: &[Span], incoming: &mut Vec<Span>) -> Outcome<()> {
    let from = team.comm().rank;
    let mut announcements = Vec::new();
    for (to, part) in outgoing.iter().enumerate() {
        if part.len > 0 {
            announcements.push(AnnouncedLength { to, from, bytes: part.len });
        }
    }
    incoming.resize(team.comm().size(), Span::default());
    let arrived = sparse::route(team, announcements, |announcement| announcement.to)?;
    for AnnouncedLength { from, bytes, .. } in arrived {
        incoming[from].len = bytes;
    }
    Ok(())
}
