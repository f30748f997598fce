//! Runs a plan over the network: with MPI's own collective where it has one and gets it right, and else with transfers alone.
//!
//! An all-reduce always takes transfers, so that every rank gets the same bits: each element is folded once and then
//! copied, or by two partners from the same operands in the same order.

use allcomm_types::plan::{Plan, Ranks};
use allcomm_types::units::CACHE_LINE;
use allcomm_types::{HostScratch, Reduction, Result};

use super::transfers::{Among, TransferLists, Transfers};
use super::trees;
use crate::backend::pairwise;
use crate::model::outcome::Outcome;
use crate::model::stages::{WORTH_A_TRANSFER, folds_in_pairs};
use crate::progress::team::Team;
use crate::progress::waits::clock::serves_mpi_program;
use crate::progress::waits::waiter::Waiter;
use crate::transport::interface::StandIn;

/// Reductions run at least this many bytes at a time, which is few enough to stay in the cache.
const MIN_CHUNK: usize = 4 << 20;

/// With many ranks the chunk grows, so that each rank's piece of it stays this long.
const PIECE: usize = 128 << 10;

/// The chunk grows no further than this.
const MAX_CHUNK: usize = 32 << 20;

/// One rank's memory and settings for running plans over the network.
#[derive(Debug)]
pub(super) struct Network {
    reproducible: bool,
    chunk: usize,
    /// It has room for a [`pairwise::scratch_size`] of the chunk, whatever the number of ranks in a plan.
    scratch: HostScratch,
    lists: TransferLists,
    /// Whether some rank may run a started call on a thread that may not call MPI.
    may_funnel: bool,
}

/// An algorithm that needs only transfers.
enum Algorithm {
    TreeAllReduce(Reduction),
    TreeBroadcast { root: usize },
    PairwiseFold(Reduction),
    PairwiseRelay,
}

impl Network {
    /// Makes room for plans of up to all the ranks. It is collective.
    pub fn set_up(team: Team) -> Outcome<Self> {
        let comm = team.comm();
        let settings = &team.member.settings;
        let ranks = comm.size();
        let chunk = settings.chunk_size.unwrap_or((ranks * PIECE).clamp(MIN_CHUNK, MAX_CHUNK));
        let mut scratch = HostScratch::default();
        team.all_ok(scratch.reserve(chunk.max(CACHE_LINE * ranks)))?;
        // The preload starts no call on a thread.
        let may_funnel = comm.capabilities.has_collectives
            && !serves_mpi_program()
            && team.first_where(!comm.is_threaded())?.is_some();
        let lists = TransferLists::default();
        Ok(Self { reproducible: settings.reproducible, chunk, scratch, lists, may_funnel })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.size()
    }

    /// The transfers `among` some ranks, for an algorithm of the caller's.
    pub fn transfers<'a, 'w>(
        &'a mut self,
        among: Among<'a>,
        waiter: &'a mut Waiter<'w>,
    ) -> Transfers<'a, 'w> {
        Transfers { among, lists: &mut self.lists, waiter }
    }

    /// Runs `plan` as MPI's own collective if it is for MPI, and returns whether it was. The answer is the same on all ranks.
    ///
    /// # Safety
    /// `plan` is valid, and all ranks pass matching ones.
    pub unsafe fn run_in_mpi(&mut self, plan: &Plan, waiter: &Waiter) -> Result<bool> {
        let team = Team { member: waiter.member(), history: waiter.history() };
        let comm = team.comm();
        let len = pairwise::scratch_size(self.chunk, plan.size);
        let stand_in = StandIn { address: self.scratch.as_mut_ptr(), len };
        if !comm.transport.has_collective(plan, stand_in, self.reproducible) {
            return Ok(false);
        }
        // A blocking collective can't be funneled: it would hold up the thread that serves, for as long as any other rank's
        // stays away. So the ranks ask whether all are on their own, unless that would cost as much as the call.
        if self.may_funnel {
            if plan.block == 0 {
                return team.barrier().map(|()| true);
            }
            let is_short = plan.block.saturating_mul(plan.size) <= WORTH_A_TRANSFER;
            if is_short || team.first_where(!comm.allows_this_thread())?.is_some() {
                return Ok(false);
            }
        }
        // SAFETY: the caller's plan is valid and matches the others', the transport has a collective for it, and the
        // scratch memory has room for `len` bytes.
        comm.heartbeat.blocking(|| unsafe {
            comm.transport.run_collective(plan, stand_in, self.reproducible)
        })?;
        Ok(true)
    }

    /// Runs `plan` by transfers `among` some ranks.
    ///
    /// # Safety
    /// `plan` is valid, has the number of those ranks and this one's place among them, and matches theirs.
    pub unsafe fn run(&mut self, plan: &Plan, among: Among, waiter: &mut Waiter) -> Result<()> {
        let algorithm = self.choose(plan);
        let scratch = self.scratch.as_mut_ptr();
        let chunk = pairwise::scratch_size(self.chunk, plan.size);
        let wire = &mut self.transfers(among, waiter);
        // SAFETY: the caller's plan is valid and matches the others', the algorithm was chosen for its pattern, and the
        // scratch memory has room for a chunk.
        unsafe {
            match algorithm {
                Algorithm::TreeAllReduce(reduction) => {
                    for window in plan.windows(chunk) {
                        trees::all_reduce(wire, plan, reduction, window, scratch)?;
                    }
                }
                Algorithm::TreeBroadcast { root } => {
                    for window in plan.windows(chunk) {
                        trees::broadcast(wire, plan, root, window)?;
                    }
                }
                Algorithm::PairwiseFold(reduction) => {
                    pairwise::fold(wire, plan, reduction, scratch, chunk)?;
                }
                Algorithm::PairwiseRelay => pairwise::relay(wire, plan)?,
            }
        }
        Ok(())
    }

    fn choose(&self, plan: &Plan) -> Algorithm {
        let pattern = &plan.pattern;
        let all_get_the_same =
            pattern.to == Ranks::All && !pattern.personal && pattern.scan.is_none();
        let suits_a_tree = all_get_the_same && plan.size > 1;
        if let Some(reduction) = pattern.fold {
            // A proxy would have to pass a long array on whole, in each direction.
            let is_long = plan.block >= plan.size * WORTH_A_TRANSFER;
            let proxies_cost_little = plan.size.is_power_of_two() || !is_long;
            if suits_a_tree && proxies_cost_little && folds_in_pairs(reduction, self.reproducible) {
                return Algorithm::TreeAllReduce(reduction);
            }
            return Algorithm::PairwiseFold(reduction);
        }
        match pattern.from {
            Ranks::Only(root) if suits_a_tree && plan.varying.is_none() => {
                Algorithm::TreeBroadcast { root }
            }
            _ => Algorithm::PairwiseRelay,
        }
    }
}
