//! Runs a plan over the network: with MPI's own collective where it has one and gets it right, and else
//! with transfers alone.
//!
//! An all-reduce always takes transfers, so that every rank gets the same bits: each element is folded
//! once and then copied, or by two partners from the same operands in the same order.

use std::ops::Range;

use allcomm_reduce::{AddressList, Stores, copy, fold};
use allcomm_types::plan::{Plan, Ranks, Span};
use allcomm_types::{Error, Reduction, Result};

use super::butterfly;
use crate::backend::pairwise::{self, Wire};
use crate::model::settings::Settings;
use crate::model::stages::{WORTH_A_TRANSFER, folds_in_pairs};
use crate::progress::waits::waiter::{Awaited, Waiter};
use crate::sys::exit::or_abort;
use crate::transport::comm::tags;
use crate::transport::interface::{StandIn, Transfer};

/// Reductions run this many bytes at a time, few enough to stay in the cache.
const CHUNK: usize = 4 << 20;

/// With many ranks the chunk grows, so that each rank's piece stays this many bytes, up to a limit.
const PIECE: usize = 128 << 10;
const MAX_CHUNK: usize = 32 << 20;

#[derive(Debug)]
pub(super) struct Network {
    reproducible: bool,
    chunk: usize,
    /// Only its capacity is used, so it costs no memory until a fold touches it.
    scratch: Vec<u128>,
    /// Each with its peer.
    pending: Vec<(Transfer, usize)>,
    sources: AddressList,
}

impl Network {
    /// For plans of up to so many `ranks`.
    pub fn new(ranks: usize, settings: &Settings) -> Result<Self> {
        let chunk = settings.chunk_size.unwrap_or((ranks * PIECE).clamp(CHUNK, MAX_CHUNK));
        let (mut scratch, pending, sources): (Vec<u128>, _, _) = Default::default();
        scratch
            .try_reserve_exact(chunk.max(64 * ranks).div_ceil(size_of::<u128>()))
            .map_err(|error| Error::io("allocating scratch memory", error))?;
        Ok(Self { reproducible: settings.reproducible, chunk, scratch, pending, sources })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.capacity() * size_of::<u128>()
    }

    /// Runs `plan` as MPI's own collective, or returns `None` on all ranks if it is not for MPI.
    ///
    /// # Safety
    /// `plan` is valid, and all ranks pass matching ones.
    pub unsafe fn run_in_mpi(&mut self, plan: &Plan, waiter: &Waiter) -> Option<Result<()>> {
        let comm = waiter.member().comm();
        if !comm.capabilities.has_collectives {
            return None;
        }
        let len = pairwise::scratch_size(self.chunk, plan.size);
        let stand_in = StandIn { address: self.scratch.as_mut_ptr().cast(), len };
        // SAFETY: the caller's plan is valid and matches the others', and the scratch memory has room for any `scratch_size`.
        comm.heartbeat.blocking(|| unsafe {
            comm.transport.run_collective(plan, stand_in, self.reproducible)
        })
    }

    /// Transfers between `ranks`, or else between all of the communicator's. An average divides by `size`.
    pub fn among<'a, 'w>(
        &'a mut self,
        ranks: Option<&'a [usize]>,
        size: usize,
        waiter: &'a mut Waiter<'w>,
    ) -> Transfers<'a, 'w> {
        Transfers { waiter, ranks, size, pending: &mut self.pending, sources: &mut self.sources }
    }

    /// Runs `plan` by transfers, among `ranks` or else among all of the communicator's.
    ///
    /// # Safety
    /// `plan` is valid, has this rank's place among those, and matches theirs.
    pub unsafe fn run(
        &mut self,
        plan: &Plan,
        ranks: Option<&[usize]>,
        waiter: &mut Waiter,
    ) -> Result<()> {
        let scratch = self.scratch.as_mut_ptr().cast();
        let len = pairwise::scratch_size(self.chunk, plan.size);
        let reproducible = self.reproducible;
        let mut wire = self.among(ranks, plan.size, waiter);
        let pattern = plan.pattern;
        let is_long = plan.block >= plan.size * WORTH_A_TRANSFER;
        let reaches_all = pattern.to == Ranks::All && !pattern.personal && plan.size > 1;
        // SAFETY: the caller's promise, and the scratch memory has room for any `scratch_size`.
        unsafe {
            match (pattern.fold, pattern.from) {
                (Some(reduction), _)
                    if reaches_all
                        && pattern.scan.is_none()
                        && folds_in_pairs(reduction, reproducible)
                        && (plan.size.is_power_of_two() || !is_long) =>
                {
                    plan.windows(len)
                        .try_for_each(|window| wire.butterfly(plan, reduction, window, scratch))
                }
                (Some(reduction), _) => pairwise::fold(&mut wire, plan, reduction, scratch, len),
                (None, Ranks::Only(root)) if reaches_all && plan.varying.is_none() => {
                    plan.windows(len).try_for_each(|window| wire.broadcast(plan, root, window))
                }
                (None, _) => pairwise::relay(&mut wire, plan),
            }
        }
    }
}

/// The transport's transfers as a [`Wire`].
pub(super) struct Transfers<'a, 'w> {
    waiter: &'a mut Waiter<'w>,
    ranks: Option<&'a [usize]>,
    size: usize,
    pending: &'a mut Vec<(Transfer, usize)>,
    sources: &'a mut AddressList,
}

impl Transfers<'_, '_> {
    /// Sends a span of `src` to `peer`, and receives from it at `dst`. Either may be empty.
    unsafe fn swap(
        &mut self,
        peer: usize,
        (src, sent): (*const u8, Span),
        (dst, received): (*mut u8, Span),
    ) -> Result<()> {
        // SAFETY: the callers pass valid spans, whose lengths both ends agree on.
        unsafe {
            (received.len > 0)
                .then(|| self.receive(peer, dst.add(received.at), received.len))
                .transpose()?;
            (sent.len > 0).then(|| self.send(peer, src.add(sent.at), sent.len)).transpose()?;
        }
        self.flush()
    }

    /// [`swap`](Self::swap), of so many bytes at each address.
    pub unsafe fn trade(
        &mut self,
        peer: usize,
        sent: (*const u8, usize),
        received: (*mut u8, usize),
    ) -> Result<()> {
        let whole = |len| Span { at: 0, len };
        // SAFETY: the caller's promise.
        unsafe { self.swap(peer, (sent.0, whole(sent.1)), (received.0, whole(received.1))) }
    }

    /// An all-gather in place, in which a member's bytes run from its `start` to that of the next.
    ///
    /// # Safety
    /// Those lie in the `buffer`, and all members pass the same lengths.
    pub unsafe fn all_gather(
        &mut self,
        (me, members): (usize, usize),
        buffer: *mut u8,
        start: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let bytes = |run: Range<usize>| Span {
            at: start(run.start),
            len: start(run.end) - start(run.start),
        };
        // SAFETY: the caller's promise. What a client gets back has its own bytes as they were.
        butterfly::rounds(me, members).try_for_each(|it| unsafe {
            self.swap(it.peer, (buffer, bytes(it.sent)), (buffer, bytes(it.received)))
        })
    }

    /// An all-reduce of `window` among pairs, in `log2 P` rounds. While what they share is long, partners keep
    /// half of it each, and at the end hand those back. Ranks past the last power of two go through a proxy.
    ///
    /// # Safety
    /// As for [`Network::run`], and the window fits in `scratch`.
    unsafe fn butterfly(
        &mut self,
        plan: &Plan,
        reduction: Reduction,
        window: Span,
        scratch: *mut u8,
    ) -> Result<()> {
        let me = plan.rank;
        let rounds = plan.size.ilog2();
        let nothing = Span::default();
        let cube = 1 << rounds;
        let mut total = plan.src;
        let mut span = window;
        let client = Some(me + cube).filter(|&rank| rank < plan.size);
        let halvings = (window.len / WORTH_A_TRANSFER).max(1).ilog2().min(rounds);
        let halves =
            |span: Span, round: u32| [0, 1].map(|flip| span.share((me >> round & 1) ^ flip, 2));
        let start = |span: Span| Span { at: 0, ..span };
        // SAFETY: every span lies in both buffers, and fits in the scratch memory.
        unsafe {
            if me >= cube {
                self.swap(me - cube, (plan.src, window), (plan.dst, nothing))?;
                return self.swap(me - cube, (plan.src, nothing), (plan.dst, window));
            }
            if let Some(client) = client {
                self.swap(client, (total, nothing), (scratch, start(window)))?;
                fold(
                    reduction.partial(),
                    plan.size,
                    &[plan.src_at(window), scratch],
                    plan.dst_at(window),
                    window.len,
                    Stores::Cached,
                );
                total = plan.dst;
            }
            for round in 0..rounds {
                let peer = me ^ 1 << round;
                let [kept, given] = if round < halvings { halves(span, round) } else { [span; 2] };
                self.swap(peer, (total, given), (scratch, start(kept)))?;
                let mut operands = [total.add(kept.at), scratch];
                operands.rotate_left(usize::from(peer < me));
                let step = if round + 1 == rounds { reduction } else { reduction.partial() };
                fold(step, plan.size, &operands, plan.dst_at(kept), kept.len, Stores::Cached);
                total = plan.dst;
                span = kept;
            }
            for round in (0..halvings).rev() {
                let [kept, given] = halves(
                    (0..round).fold(window, |span, earlier| halves(span, earlier)[0]),
                    round,
                );
                self.swap(me ^ 1 << round, (plan.dst, kept), (plan.dst, given))?;
            }
            client
                .map_or(Ok(()), |client| self.swap(client, (plan.dst, window), (plan.dst, nothing)))
        }
    }

    /// A broadcast of `window` down a binary tree. Later windows follow while this one is on its way.
    ///
    /// # Safety
    /// As for [`Network::run`].
    unsafe fn broadcast(&mut self, plan: &Plan, root: usize, window: Span) -> Result<()> {
        let (place, rank_at) =
            ((plan.rank + plan.size - root) % plan.size, |place: usize| (place + root) % plan.size);
        // SAFETY: the window lies in `dst`, and on the root in `src`.
        unsafe {
            match place {
                0 => self.copy(plan.src_at(window), plan.dst_at(window), window.len)?,
                _ => self.swap(
                    rank_at((place - 1) / 2),
                    (plan.dst, Span::default()),
                    (plan.dst, window),
                )?,
            }
            for child in 2 * place + 1..plan.size.min(2 * place + 3) {
                self.send(rank_at(child), plan.dst_at(window), window.len)?;
            }
        }
        self.flush()
    }
}

impl Wire for Transfers<'_, '_> {
    unsafe fn send(&mut self, to: usize, src: *const u8, bytes: usize) -> Result<()> {
        let to = self.ranks.map_or(to, |ranks| ranks[to]);
        // SAFETY: the contract of `Wire`.
        let sending = unsafe { self.waiter.member().comm().send(to, tags::PAIRWISE, src, bytes) };
        self.pending.push((or_abort(sending), to));
        Ok(())
    }

    unsafe fn receive(&mut self, from: usize, dst: *mut u8, bytes: usize) -> Result<()> {
        let from = self.ranks.map_or(from, |ranks| ranks[from]);
        // SAFETY: the contract of `Wire`, and both ends of a plan agree on the length.
        let receiving =
            unsafe { self.waiter.member().comm().receive(Some(from), tags::PAIRWISE, dst, bytes) };
        self.pending.push((or_abort(receiving), from));
        Ok(())
    }

    /// MPI holds the caller's memory, so its transfers can't fail. Others are withdrawn.
    fn flush(&mut self) -> Result<()> {
        for (mut transfer, peer) in self.pending.drain(..) {
            if transfer.withdraws_on_drop() {
                self.waiter.until(Awaited::Relay(peer), || transfer.test())?;
            } else {
                or_abort(self.waiter.member().comm().heartbeat.blocking(|| transfer.wait()));
            }
        }
        Ok(())
    }

    unsafe fn copy(&mut self, src: *const u8, dst: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the contract of `Wire`.
        unsafe { copy(src, dst, bytes, Stores::Cached) };
        Ok(())
    }

    unsafe fn fold(
        &mut self,
        reduction: Reduction,
        count: usize,
        first: *const u8,
        stride: usize,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        let sources = self.sources.of((0..count).map(|index| first.wrapping_add(index * stride)));
        // SAFETY: the contract of `Wire`.
        unsafe { fold(reduction, self.size, sources, dst, bytes, Stores::Cached) };
        Ok(())
    }
}
