//! The collectives whose parts differ in length.
//!
//! They take two passes. In the first, the ranks gather each one's memory order, its longest part,
//! which sets the rounds, and a checksum. A rank adds a hash of (sender, receiver, length) for each part
//! that it sends and subtracts one for each that it expects, so the total is zero if all pairs agree.

use allcomm_types::plan::{Plan, Span, Varying};
use allcomm_types::{Element, Error, ErrorKind, Order, Result};

use crate::Communicator;
use crate::buffer::{Buffer, BufferMut, Readable, Writable};
use crate::call::{Call, Collective};
use crate::describe::{Arguments, Work};
use crate::engine::{Engine, Outcome, Stop};
use crate::mpi::Comm;

/// Where each rank's part lies in a buffer: a count and an offset for each, in elements. Parts may be
/// empty, and in any order. Those of a destination must not overlap, and what lies between them is
/// left alone.
#[derive(Clone, Copy, Debug)]
pub struct Parts<'a> {
    counts: &'a [usize],
    offsets: Option<&'a [usize]>,
}

impl<'a> Parts<'a> {
    /// Part `r` is `counts[r]` elements from `offsets[r]` on.
    pub fn new(counts: &'a [usize], offsets: &'a [usize]) -> Self {
        Self { counts, offsets: Some(offsets) }
    }

    /// The parts follow each other from the start of the buffer, with no gaps.
    pub fn packed(counts: &'a [usize]) -> Self {
        Self { counts, offsets: None }
    }

    /// Appends the parts, in bytes, to `spans`. Errors speak of the buffer by `name`.
    fn place(
        self,
        (name, len): (&str, usize),
        (ranks, size): (usize, usize),
        spans: &mut Vec<Span>,
    ) -> Result<()> {
        for (what, list) in [("counts", Some(self.counts)), ("offsets", self.offsets)] {
            if let Some(given) = list.map(<[_]>::len).filter(|&given| given != ranks) {
                let message = format!("the {name} has {given} {what}, but there are {ranks} ranks");
                return Err(Error::invalid(message));
            }
        }
        let mut end = 0;
        for (rank, &count) in self.counts.iter().enumerate() {
            let at = self.offsets.filter(|_| count > 0).map_or(end, |offsets| offsets[rank]);
            end = at.checked_add(count).filter(|&end| end <= len).ok_or_else(|| {
                Error::invalid(format!(
                    "part {rank}, of {count} elements from {at} on, passes the end of the {name}, \
                     which holds {len}"
                ))
            })?;
            spans.push(Span { at: at * size, len: count * size });
        }
        Ok(())
    }
}

/// A communicator's room for the description of one call, kept so that none allocates.
#[derive(Debug, Default)]
pub(crate) struct Tables {
    outgoing: Vec<Span>,
    incoming: Vec<Span>,
    by_offset: Vec<usize>,
    summaries: Vec<u64>,
}

impl Tables {
    /// A side without `Parts` is one part: its whole buffer.
    fn fill(
        &mut self,
        arguments: &Arguments,
        plan: &Plan,
        parts: [Option<Parts>; 2],
    ) -> Result<()> {
        let size = arguments.element.size();
        let sides = [
            ("source", arguments.src.filter(|_| plan.sends()), &mut self.outgoing),
            ("destination", Some(arguments.dst).filter(|_| plan.receives()), &mut self.incoming),
        ];
        for ((name, buffer, spans), parts) in sides.into_iter().zip(parts) {
            spans.clear();
            match (buffer, parts) {
                (Some(raw), Some(parts)) => {
                    parts.place((name, raw.len), (plan.size, size), spans)?
                }
                (Some(raw), None) => spans.push(Span { at: 0, len: raw.len * size }),
                (None, _) => {}
            }
        }
        let Self { incoming, by_offset, .. } = self;
        by_offset.clear();
        by_offset.extend((0..incoming.len()).filter(|&rank| incoming[rank].len > 0));
        by_offset.sort_unstable_by_key(|&rank| incoming[rank].at);
        let end = |rank: usize| incoming[rank].at + incoming[rank].len;
        match by_offset.windows(2).find(|pair| end(pair[0]) > incoming[pair[1]].at) {
            Some([a, b]) => {
                Err(Error::invalid(format!("parts {a} and {b} of the destination overlap")))
            }
            _ => Ok(()),
        }
    }

    fn run(
        &mut self,
        engine: &mut Engine,
        call: &Call,
        order: Option<Order>,
        work: Result<Work>,
    ) -> Outcome<()> {
        let (rank, size) = (engine.comm().rank(), engine.comm().size());
        let varying = Some(Varying { outgoing: &self.outgoing, incoming: &self.incoming });
        let work = work.map(|work| Work { plan: Plan { varying, ..work.plan }, ..work });
        let [checksum, longest] = work.as_ref().map_or([0; 2], |work| summarize(&work.plan));
        let mine = [checksum, longest, order.map_or(u64::MAX, |order| order as u64)];
        self.summaries.resize(3 * size, 0);
        let all = self.summaries.raw_mut();
        let gather = Arguments::new::<u64>(Collective::AllGather, Some(mine.raw()), all);
        let first = work.clone().and_then(|_| gather.uniform(&mut gather.call(), rank, size));
        engine.run(call, first)?;

        let (mut work, summaries) = (work?, self.summaries.as_chunks::<3>().0);
        let first_in =
            |order: Order| summaries.iter().position(|summary| summary[2] == order as u64);
        if let (Some(c), Some(fortran)) = (first_in(Order::C), first_in(Order::Fortran)) {
            let message = format!(
                "rank {c} passed C order, rank {fortran} Fortran order; all ranks must pass the same"
            );
            let blamed = [c.min(fortran), c.max(fortran)];
            return Err(Stop::Refused(Error::new(ErrorKind::Mismatch, message).blaming(blamed)));
        }
        if summaries.iter().fold(0u64, |total, summary| total.wrapping_add(summary[0])) != 0 {
            return Err(Stop::Refused(find_pair(engine.comm(), call, &work.plan)?));
        }
        work.plan.block = summaries.iter().map(|summary| summary[1] as usize).fold(0, usize::max);
        engine.run(call, Ok(work))
    }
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
fn find_pair(comm: &Comm, call: &Call, plan: &Plan) -> Result<Error> {
    let element = call.element.expect("the call has arrays");
    let sends = |to| plan.sends() && plan.receivers().contains(&to);
    let lengths = (0..plan.size).map(|to| if sends(to) { plan.outgoing(to).len } else { 0 });
    let offered = comm.all_to_all(&lengths.collect::<Vec<_>>())?;
    let mut pairs = (plan.senders().filter(|_| plan.receives()))
        .map(|from| [from, offered[from], plan.incoming(from).len]);
    let differs = |pair: &[usize; 3]| pair[1] != pair[2];
    let found = comm.all_gather(&[pairs.find(differs).unwrap_or_default()])?;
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

/// Collectives with a count for each rank. Senders' and receivers' counts are compared before anything
/// is written. Offsets count elements in memory order, and shapes are not compared.
impl Communicator {
    fn varying(&self, arguments: Arguments, parts: [Option<Parts>; 2]) -> Result<()> {
        arguments.packed(|arguments| {
            let (mut call, mut engine) = (arguments.call(), self.engine());
            let mut tables = std::mem::take(&mut engine.tables);
            let work = (arguments.locate(&mut call, self.rank(), self.size()))
                .and_then(|work| tables.fill(arguments, &work.plan, parts).map(|()| work));
            // Shapes may differ, and with them whether a rank's order matters at all.
            let order = (call.digest != 0).then_some(call.order);
            let call = Call { digest: 0, order: Order::C, ..call };
            let outcome = engine.perform(&call, |engine| tables.run(engine, &call, order, work));
            engine.tables = tables;
            outcome
        })
    }

    /// [`all_to_all`](Self::all_to_all), with part `r` of `sent` going to rank `r`, and part `r` of
    /// `received` coming from it.
    ///
    /// ```
    /// # use allcomm::Parts;
    /// # let world = allcomm::init()?;
    /// // Rank r gets r + 1 elements from each rank.
    /// let (sent, received) = (Vec::from_iter(1..=world.size()), vec![world.rank() + 1; world.size()]);
    /// let (src, mut dst) = (vec![1.0; sent.iter().sum()], vec![0.0; received.iter().sum()]);
    /// world.all_to_all_varying(&src, Parts::packed(&sent), &mut dst, Parts::packed(&received))?;
    /// assert!(dst.iter().all(|&value| value == 1.0));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_to_all_varying<T: Element>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        sent: Parts,
        dst: &mut (impl BufferMut<T> + ?Sized),
        received: Parts,
    ) -> Result<()> {
        let collective = Collective::AllToAllVarying;
        let arguments = Arguments::new::<T>(collective, Some(src.raw()), dst.raw_mut());
        self.varying(arguments, [Some(sent), Some(received)])
    }

    /// [`all_gather`](Self::all_gather), with each rank's `part` going to its place among `parts`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (particles, mut counts) = (vec![0.5; world.rank() + 2], vec![0; world.size()]);
    /// world.all_gather(&[particles.len()], &mut counts)?;
    /// let mut all = vec![0.0; counts.iter().sum()];
    /// world.all_gather_varying(&particles, &mut all, allcomm::Parts::packed(&counts))?;
    /// assert!(all.iter().all(|&value| value == 0.5));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_gather_varying<T: Element>(
        &self,
        part: &(impl Buffer<T> + ?Sized),
        whole: &mut (impl BufferMut<T> + ?Sized),
        parts: Parts,
    ) -> Result<()> {
        let collective = Collective::AllGatherVarying;
        let arguments = Arguments::new::<T>(collective, Some(part.raw()), whole.raw_mut());
        self.varying(arguments, [None, Some(parts)])
    }

    /// [`gather`](Self::gather), with each rank's `part` going to its place among `parts`. Only the
    /// root's `whole` and `parts` are looked at.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (counts, offsets) = (vec![1; world.size()], Vec::from_iter((0..world.size()).map(|r| 2 * r)));
    /// let mut whole = vec![-1; 2 * world.size()];
    /// world.gather_varying(&[7], &mut whole, allcomm::Parts::new(&counts, &offsets), 0)?;
    /// assert!(world.rank() != 0 || whole[..2] == [7, -1]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn gather_varying<T: Element>(
        &self,
        part: &(impl Buffer<T> + ?Sized),
        whole: &mut (impl BufferMut<T> + ?Sized),
        parts: Parts,
        root: usize,
    ) -> Result<()> {
        let collective = Collective::GatherVarying;
        let arguments = Arguments::new::<T>(collective, Some(part.raw()), whole.raw_mut());
        self.varying(arguments.root(root), [None, Some(parts)])
    }

    /// [`scatter`](Self::scatter), with each rank getting its own of `parts`, which must be as long as
    /// its `part`. Only the root's `whole` and `parts` are looked at.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let counts = Vec::from_iter(1..=world.size());
    /// let (whole, mut part) = (vec![3u8; counts.iter().sum()], vec![0; world.rank() + 1]);
    /// world.scatter_varying(&whole, allcomm::Parts::packed(&counts), &mut part, 0)?;
    /// assert_eq!(part[0], 3);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn scatter_varying<T: Element>(
        &self,
        whole: &(impl Buffer<T> + ?Sized),
        parts: Parts,
        part: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let collective = Collective::ScatterVarying;
        let arguments = Arguments::new::<T>(collective, Some(whole.raw()), part.raw_mut());
        self.varying(arguments.root(root), [Some(parts), None])
    }
}
