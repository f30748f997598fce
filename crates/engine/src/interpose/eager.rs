//! Collectives in which a sender doesn't wait, for the preload: MPI's don't, and programs' speed depends on that.
//!
//! A sender has returned by the time that a difference shows, so that breaks the communicator. A receiver may have more room than
//! its sender uses, which the standard forbids and MPI runs.

use std::collections::BTreeSet;

use allcomm_reduce::{AddressList, Stores, copy, deliver, pack};
use allcomm_shm::{Backlog, Halt, Node};
use allcomm_types::plan::{Pattern, Plan, Ranks, Span};
use allcomm_types::{Error, ErrorKind, Result};

use crate::backend::segments::share_file;
use crate::model::call::Call;
use crate::model::mismatch::{compare, unlike_calls};
use crate::model::outcome::Stop;
use crate::model::route::Route;
use crate::progress::team::Team;
use crate::progress::waits::waiter::{Awaited, Waiter};
use crate::sys::exit::or_abort;
use crate::sys::output::warn_once;
use crate::transport::comm::tags;
use crate::transport::interface::Transfer;

/// The longest block that is sent eagerly. A longer one gains more from being cut into rounds, or copied only once.
pub const MAX_EAGER: usize = 64 << 10;

/// The most that a receiver of an eager fold reads. Past it, sharing the fold among the ranks is quicker.
const MAX_FOLDED: usize = 64 << 10;

/// MPI counts in `int`s.
const PIECE: usize = 1 << 30;

/// The bytes that one rank has for another, or its room for another's.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Part {
    pub address: *mut u8,
    pub len: usize,
}

/// Whether a fold of blocks of this length among so many `ranks` is eager.
#[inline]
pub(crate) fn folds_eagerly(block: usize, ranks: usize) -> bool {
    block.saturating_mul(ranks - 1) <= MAX_FOLDED
}

/// One eager call, among all of a communicator's ranks.
pub(crate) struct Eager<'a> {
    node: &'a mut Node,
    team: Team<'a>,
    sources: &'a mut AddressList,
    moved: &'a mut Option<(Route, usize)>,
}

impl<'a> Eager<'a> {
    #[inline]
    pub fn new(
        node: &'a mut Node,
        team: Team<'a>,
        (sources, moved): (&'a mut AddressList, &'a mut Option<(Route, usize)>),
    ) -> Self {
        Self { node, team, sources, moved }
    }

    /// Collective: lets senders run far ahead. If the system refuses on any rank, they all run only as far as their rings allow.
    pub fn set_up_backlog(self) -> Result<()> {
        let rank = self.node.rank();
        let extent = Backlog::extent(self.node.size());
        match share_file(self.team, extent, |segment| Ok(Backlog::new(segment, rank))) {
            Ok(backlog) => self.node.use_backlog(backlog),
            Err(Stop::Refused(_)) => {}
            Err(Stop::Broken(error)) => return Err(error),
        }
        Ok(())
    }

    /// A hash of the eager calls so far, which the next step must compare.
    #[inline]
    pub fn chain(&self) -> u64 {
        self.node.chain()
    }

    /// A reduction to a root, or a scan.
    ///
    /// # Safety
    /// `plan` is valid, follows from `call`, and [folds eagerly](folds_eagerly).
    #[inline(always)]
    pub unsafe fn fold(self, call: &Call, plan: &Plan) -> Result<()> {
        let mut waiter = self.team.waiter();
        let whole = Span { at: 0, len: plan.block };
        let is_read = plan.receivers().any(|to| to != plan.rank && plan.rank < plan.operands(to));
        let fill = |payload| {
            // SAFETY: the plan is valid, and the payload has room for a block.
            is_read.then(|| unsafe { pack(plan, whole, payload) });
            Ok(())
        };
        let halted = |halt| explain(halt, plan.rank);
        let len = if is_read { plan.block } else { 0 };
        self.node.publish((&call.header(), true), len, fill, &mut waiter).map_err(halted)?;
        let senders = 0..if plan.receives() { plan.operands(plan.rank) } else { 0 };
        senders.clone().for_each(|from| self.node.expect_from(from));
        for from in senders {
            let (count, _) = self.node.receive_from(from, &mut waiter).map_err(halted)?;
            // The chain has compared this too, but only through a hash.
            if count != call.header()[1] {
                return Err(unlike_calls(from, plan.rank));
            }
        }
        // SAFETY: each sender has packed a block of this length.
        unsafe {
            deliver(plan, whole, |from| self.node.payload_of(from), self.sources, Stores::Cached);
        };
        *self.moved = Some((Route::Shm, plan.block));
        Ok(())
    }

    /// Tells all ranks the root's count of bytes, and returns that. If it is at most [`MAX_EAGER`], `transfer` gets the place of the
    /// bytes and their number, to fill on the root and to read elsewhere.
    #[inline(always)]
    pub fn broadcast(
        self,
        call: &Call,
        mut transfer: impl FnMut(*mut u8, usize) -> Result<()>,
    ) -> Result<usize> {
        let mut waiter = self.team.waiter();
        let rank = self.node.rank();
        let root = call.root.expect("it has a root") as usize;
        let mut len = call.count as usize;
        let sent = if rank == root && len <= MAX_EAGER { len } else { 0 };
        let fill = |payload| if sent > 0 { transfer(payload, sent) } else { Ok(()) };
        let halted = |halt| explain(halt, rank);
        self.node.publish((&call.header(), false), sent, fill, &mut waiter).map_err(halted)?;
        if rank != root {
            let (count, payload) = self.node.receive_from(root, &mut waiter).map_err(halted)?;
            len = fit(count as usize, len, [root, rank])?;
            if (1..=MAX_EAGER).contains(&len) {
                transfer(payload.cast_mut(), len)?;
            }
        }
        *self.moved = (len <= MAX_EAGER).then_some((Route::Shm, len));
        Ok(len)
    }

    /// A gather, scatter or all-to-all, in which only its two ends know a part's length. There is an `outgoing` part for each receiver
    /// and an `incoming` one for each sender, or none on a rank that isn't one. The incoming ones get the lengths that came.
    ///
    /// A payload is a word for each other receiver, with its part's length and place, and then the short parts. Long ones go as MPI's
    /// messages, which a receiver copies once.
    ///
    /// # Safety
    /// The outgoing parts can be read and the incoming ones written, and only this rank's own two may be the same.
    #[inline(always)]
    pub unsafe fn exchange(
        self,
        call: &Call,
        pattern: Pattern,
        outgoing: &[Part],
        incoming: &mut [Part],
    ) -> Result<()> {
        let mut waiter = self.team.waiter();
        let rank = self.node.rank();
        let size = self.node.size();
        let plan = Plan { pattern, ..Plan::empty(rank, size) };
        let comm = self.team.comm();
        let senders = plan.senders();
        let first_to = plan.receivers().start;
        let word_of = |from: usize, to: usize| {
            if pattern.to == Ranks::All { to - usize::from(to > from) } else { 0 }
        };
        let words = if pattern.to == Ranks::All { size - 1 } else { 1 };
        // The place of a part that follows `end`, and its own end.
        let after = |end: usize, len: usize| match len {
            ..64 if words <= Node::MAX_EAGER / 136 => [end, end + len],
            _ if len > MAX_EAGER || (len + 72).saturating_mul(words) > Node::MAX_EAGER => [0, end],
            _ => [end.next_multiple_of(64), end.next_multiple_of(64) + len],
        };
        let mut len = 0;
        let mut has_long = false;
        let mut totals = [0; 2];
        for (to, part) in (first_to..).zip(outgoing) {
            totals[0] += part.len;
            if to != rank {
                let [at, end] = after(len.max(8 * words), part.len);
                len = end;
                has_long |= (at == 0);
            }
        }
        let fill = |payload: *mut u8| {
            let mut end = 8 * words;
            for (to, part) in (first_to..).zip(outgoing) {
                if to != rank {
                    let at;
                    [at, end] = after(end, part.len);
                    let len = if at > 0 { part.len } else { 0 };
                    // SAFETY: the payload is aligned, and has been measured in the same way.
                    unsafe {
                        let word = payload.cast::<usize>().add(word_of(rank, to));
                        word.write(part.len << PLACE_BITS | at);
                        copy(part.address, payload.add(at), len, Stores::Cached);
                    }
                }
            }
            Ok(())
        };
        let halted = |halt| explain(halt, rank);
        self.node.publish((&call.header(), false), len, fill, &mut waiter).map_err(halted)?;

        let mut long = Long(Vec::new());
        for (to, &part) in (first_to..).zip(if has_long { outgoing } else { &[] }) {
            if to != rank && after(1, part.len)[0] == 0 {
                // SAFETY: the transfer is complete by the end of the call, or the job ends.
                long.start(part, |src, len| unsafe { comm.send(to, tags::PAIRWISE, src, len) });
            }
        }
        let count = incoming.len();
        if count > 2 {
            senders.clone().for_each(|from| self.node.expect_from(from));
        }
        // Each rank starts with another peer, and a rank that is a sender ends with itself.
        let mut index = if count > 1 { rank } else { 0 };
        for _ in 0..count {
            index = if index + 1 < count { index + 1 } else { 0 };
            let from = senders.start + index;
            let part = &mut incoming[index];
            let (src, len) = if from == rank {
                let own = outgoing[rank - first_to];
                (Some(own.address.cast_const()), own.len)
            } else {
                let record = self.node.receive_from(from, &mut waiter);
                let payload = record.map_err(|halt| long.fail(halted(halt)))?.1;
                // SAFETY: its sender is in the same call.
                let word = unsafe { payload.cast::<usize>().add(word_of(from, rank)).read() };
                let at = word % (1 << PLACE_BITS);
                ((at > 0).then(|| payload.wrapping_add(at)), word >> PLACE_BITS)
            };
            part.len = fit(len, part.len, [from, rank]).map_err(|error| long.fail(error))?;
            totals[1] += len;
            // SAFETY: the part has room for what `fit` accepts, and only this rank's own two may be the same.
            unsafe {
                match src {
                    Some(src) => copy(src, part.address, len, Stores::Cached),
                    None => long.start(*part, |dst, len| {
                        comm.receive(Some(from), tags::PAIRWISE, dst, len)
                    }),
                }
            }
        }
        if !long.0.is_empty() {
            long.finish(&mut waiter);
        }
        *self.moved = Some((Route::Shm, totals[0].max(totals[1])));
        Ok(())
    }
}

/// A part's place in its payload, which is 0 for a long one, takes this many bits of its word.
const PLACE_BITS: u32 = Node::MAX_EAGER.ilog2() + 1;

/// The transfers of long parts. MPI holds the program's memory, so while there are any an error ends the job.
struct Long(Vec<Transfer>);

impl Long {
    #[inline(never)]
    fn start(&mut self, part: Part, start: impl Fn(*mut u8, usize) -> Result<Transfer>) {
        for at in (0..part.len).step_by(PIECE) {
            self.0.push(or_abort(start(part.address.wrapping_add(at), PIECE.min(part.len - at))));
        }
    }

    #[cold]
    fn fail(&self, error: Error) -> Error {
        if self.0.is_empty() { error } else { or_abort(Err(error)) }
    }

    #[inline(never)]
    fn finish(self, waiter: &mut Waiter) {
        for mut transfer in self.0 {
            or_abort(waiter.until(Awaited::Unknown, || transfer.test()));
        }
    }
}

/// The bytes that are `sent`, if they fit in the `room` that their receiver has.
#[inline]
pub(crate) fn fit(sent: usize, room: usize, ranks: [usize; 2]) -> Result<usize> {
    #[cold]
    fn misfit(sent: usize, room: usize, [from, to]: [usize; 2]) -> Result<usize> {
        let words = format!("rank {from} sends {sent} bytes to rank {to}, which expects {room}");
        if sent > room {
            let message = format!("{words}; senders and receivers must give the same counts");
            return Err(
                Error::new(ErrorKind::Mismatch, message).blaming(BTreeSet::from([from, to]))
            );
        }
        warn_once!(
            "in a collective, {words}; they are delivered, but the MPI standard asks for equal counts"
        );
        Ok(sent)
    }
    if sent == room { Ok(sent) } else { misfit(sent, room, ranks) }
}

#[cold]
fn explain(halt: Halt, own: usize) -> Error {
    let (rank, headers) = match halt {
        Halt::Failed(error) => return error,
        Halt::Differed { rank, headers } => (rank, headers),
    };
    let [theirs, ours] = headers.map(Call::from_header).map(|call| {
        let op = call.op.map(|op| format!(" with {op}")).unwrap_or_default();
        let root = call.root.map(|root| format!(" with root {root}")).unwrap_or_default();
        format!("called {call}{op}{root}")
    });
    if theirs == ours {
        return unlike_calls(rank, own);
    }
    compare(
        [(rank, theirs), (own, ours)].into_iter(),
        "all ranks must make the same calls in the same order",
    )
}
