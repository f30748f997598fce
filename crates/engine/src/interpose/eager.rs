//! Collectives in which a sender doesn't wait for its receivers. MPI's don't, and programs' speed
//! depends on that.
//!
//! Each rank publishes a record and a payload in its [ring](allcomm_shm::eager), and reads those of
//! its senders. A sender has returned by the time that a difference between calls shows, so any
//! difference breaks the communicator.

use allcomm_reduce::{AddressList, Stores, deliver, pack};
use allcomm_shm::eager::CountRule;
use allcomm_shm::{EagerBacklog, Node};
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span};

use super::differences::{check_fit, explain};
use crate::backend::segments::share_file;
use crate::model::call::Call;
use crate::model::mismatch::unlike_calls;
use crate::model::outcome::{Moved, Stop};
use crate::model::route::Route;
use crate::progress::team::Team;

/// The longest block that is sent eagerly. A longer one gains more from being cut into rounds, or
/// from being copied only once.
pub const MAX_EAGER: usize = 64 << 10;

/// The most that a receiver of an eager fold reads. Past it, sharing the fold among the ranks is quicker.
const MAX_FOLDED: usize = 64 << 10;

/// Whether a fold of blocks of this length among so many `ranks` is short enough to be eager.
#[inline]
pub(super) fn is_short_fold(block: usize, ranks: usize) -> bool {
    block.saturating_mul(ranks - 1) <= MAX_FOLDED
}

/// What one eager call borrows from its engine. All ranks of the communicator are on the node.
pub(super) struct EagerCall<'a> {
    pub node: &'a mut Node,
    pub team: Team<'a>,
    /// Room for the addresses of a fold's operands.
    pub sources: &'a mut AddressList,
    /// The call notes its route and its bytes here, for the statistics.
    pub moved: &'a mut Option<Moved>,
}

impl EagerCall<'_> {
    /// Collective: lets senders run far ahead. If the system refuses on any rank, they all run only
    /// as far as their rings allow.
    pub fn set_up_backlog(self) -> Result<()> {
        let rank = self.node.rank();
        let size = self.node.size();
        let keep = |segment| Ok(EagerBacklog::new(segment, rank, size));
        match share_file(self.team, EagerBacklog::extent(size), keep) {
            Ok(backlog) => self.node.use_backlog(backlog),
            Err(Stop::Refused(_)) => {}
            Err(Stop::Broken(error)) => return Err(error),
        }
        Ok(())
    }

    /// Makes a reduction to a root, or a scan.
    ///
    /// # Safety
    /// `plan` is valid, follows from `call`, and is a [short fold](is_short_fold).
    #[inline(always)]
    pub unsafe fn fold(self, call: &Call, plan: &Plan) -> Result<()> {
        let mut waiter = self.team.waiter();
        let header = call.header();
        let whole = Span { at: 0, len: plan.block };
        let has_reader =
            plan.receivers().any(|to| to != plan.rank && plan.rank < plan.operands(to));
        let sent = if has_reader { plan.block } else { 0 };
        let fill = |payload| {
            if has_reader {
                // SAFETY: the caller's plan is valid, and the payload has room for the block that is sent.
                unsafe { pack(plan, whole, payload) };
            }
            Ok(())
        };
        let halted = |halt| explain(halt, plan.rank);
        self.node.publish(&header, CountRule::Equal, sent, fill, &mut waiter).map_err(halted)?;

        let senders = if plan.receives() { plan.operands(plan.rank) } else { 0 };
        for from in 0..senders {
            self.node.expect_from(from);
        }
        let [_, own_count, _] = header;
        for from in 0..senders {
            let received = self.node.receive_from(from, &mut waiter).map_err(halted)?;
            // The chain has compared the counts too, but only through a hash.
            if received.count != own_count {
                return Err(unlike_calls(from, plan.rank));
            }
        }
        let payload_of = |from| self.node.payload_of(from);
        // SAFETY: the caller's plan is valid, and each sender has packed a block of this length.
        unsafe { deliver(plan, whole, payload_of, self.sources, Stores::Cached) };
        *self.moved = Some(Moved { route: Route::Shm, bytes: plan.block });
        Ok(())
    }

    /// Tells all ranks the root's count of bytes, and returns that. If it is at most [`MAX_EAGER`],
    /// `transfer` gets the place of the bytes and their number, to fill on the root and to read
    /// elsewhere.
    #[inline(always)]
    pub fn broadcast(
        self,
        call: &Call,
        mut transfer: impl FnMut(*mut u8, usize) -> Result<()>,
    ) -> Result<usize> {
        let mut waiter = self.team.waiter();
        let rank = self.node.rank();
        let root = call.root.expect("a broadcast has a root") as usize;
        let mut len = call.count as usize;
        let sent = if rank == root && len <= MAX_EAGER { len } else { 0 };
        let fill = |payload| if sent > 0 { transfer(payload, sent) } else { Ok(()) };
        let halted = |halt| explain(halt, rank);
        self.node
            .publish(&call.header(), CountRule::MayDiffer, sent, fill, &mut waiter)
            .map_err(halted)?;
        if rank != root {
            let received = self.node.receive_from(root, &mut waiter).map_err(halted)?;
            check_fit(received.count as usize, len, root, rank)?;
            len = received.count as usize;
            if (1..=MAX_EAGER).contains(&len) {
                transfer(received.payload.cast_mut(), len)?;
            }
        }
        *self.moved = (len <= MAX_EAGER).then_some(Moved { route: Route::Shm, bytes: len });
        Ok(len)
    }
}
