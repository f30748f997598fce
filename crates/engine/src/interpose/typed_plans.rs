//! The plans of all-to-alls whose blocks each have a type: making one, and keeping the last few.

use allcomm_types::boxes::Piece;
use bytemuck::{Pod, Zeroable};

use super::differences::Misfit;
use super::lattice::Lattice;
use crate::engine::calls::Engine;
use crate::engine::scratch::ScratchClaim;
use crate::model::outcome::{Outcome, Stop};
use crate::redistribution::schedule::{Pieces, Schedule};

/// The most plans that a communicator keeps. A parallel FFT has two for each shape and type of its arrays.
const MAX_KEPT: usize = 16;

/// A rank's two blocks for one other, or for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct TypedBlocks {
    /// The bytes of its source that it sends to that rank.
    pub sent: Lattice,
    /// The bytes of its destination that it receives from that rank.
    pub received: Lattice,
}

/// What a rank does in the calls in which all ranks have the blocks that they had when they made this.
#[derive(Debug)]
pub(super) struct TypedPlan {
    /// It is the same on all ranks, and is not 0. No other plan of the communicator has had it.
    pub number: u64,
    /// It is `None` on all ranks if any sender and its receiver have no common shape.
    pub schedule: Option<Schedule>,
    /// This rank's blocks for each rank.
    blocks: Vec<TypedBlocks>,
    last_use: u64,
    /// A GPU's packed copies last as long as the plan, since other processes may have mapped them.
    _scratch: ScratchClaim,
}

/// A set of the kept plans, with a bit for each place.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct PlanSet(u64);

impl PlanSet {
    pub fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    fn contains(self, place: usize) -> bool {
        self.0 >> place & 1 == 1
    }
}

/// A communicator's plans. Its ranks add and use them only together, so each has the same ones in the same places.
#[derive(Debug, Default)]
pub(super) struct TypedPlans {
    kept: Vec<TypedPlan>,
    /// The number of times that any has been used.
    uses: u64,
}

impl TypedPlans {
    /// The plans in which this rank has these `blocks`. There may be several, which differ on other ranks.
    pub fn matching(&self, blocks: &[TypedBlocks]) -> PlanSet {
        let bytes: &[u8] = bytemuck::cast_slice(blocks);
        let mut set = PlanSet::default();
        for (place, plan) in self.kept.iter().enumerate() {
            set.0 |= u64::from(bytemuck::cast_slice::<_, u8>(&plan.blocks) == bytes) << place;
        }
        set
    }

    /// The place of the plan in `set` that was used last.
    pub fn latest_in(&self, set: PlanSet) -> Option<usize> {
        let places = (0..self.kept.len()).filter(|&place| set.contains(place));
        places.max_by_key(|&place| self.kept[place].last_use)
    }

    pub fn at(&self, place: usize) -> &TypedPlan {
        &self.kept[place]
    }

    /// Notes that all ranks are using the plan at `place`, and returns that.
    pub fn use_at(&mut self, place: usize) -> &TypedPlan {
        self.uses += 1;
        self.kept[place].last_use = self.uses;
        &self.kept[place]
    }

    /// Collective, inside a call on which the ranks have agreed. Makes a plan of this rank's `own` blocks for each rank, and
    /// of `theirs` for this one. Returns its place, which may be that of the plan that has been unused for longest.
    pub fn add(
        &mut self,
        engine: &mut Engine,
        own: &[TypedBlocks],
        theirs: &[TypedBlocks],
    ) -> Outcome<usize> {
        let schedule = make_schedule(engine, own, theirs)?;
        self.uses += 1;
        if self.kept.len() == MAX_KEPT {
            let oldest = (0..MAX_KEPT).min_by_key(|&place| self.kept[place].last_use);
            self.kept.swap_remove(oldest.expect("there are plans"));
        }
        let number = self.uses;
        self.kept.push(TypedPlan {
            number,
            schedule,
            blocks: own.to_vec(),
            last_use: number,
            _scratch: engine.claim_scratch(),
        });
        Ok(self.kept.len() - 1)
    }
}

/// Collective. It refuses the call if any block is longer than its room. One that is shorter is left to MPI.
fn make_schedule(
    engine: &mut Engine,
    own: &[TypedBlocks],
    theirs: &[TypedBlocks],
) -> Outcome<Option<Schedule>> {
    let rank = engine.comm().rank;
    let pieces = pieces_of(rank, own, theirs);
    if !engine.holds_anywhere(pieces.is_none())? {
        return pieces.map(|pieces| Schedule::new(engine, pieces)).transpose();
    }
    let mut misfits = own.iter().zip(theirs).enumerate().map(|(from, (own, theirs))| Misfit {
        from,
        to: rank,
        sent: theirs.sent.bytes(),
        room: own.received.bytes(),
    });
    match engine.team().first(misfits.find(|block| block.sent > block.room))? {
        Some((_, misfit)) => Err(Stop::Refused(misfit.error())),
        None => Ok(None),
    }
}

/// The pieces of `rank`, unless one of its blocks can't be copied. Both ends of a piece compute it from the same two lattices.
fn pieces_of(rank: usize, own: &[TypedBlocks], theirs: &[TypedBlocks]) -> Option<Pieces> {
    let mut pieces = Pieces::default();
    for (peer, (own, theirs)) in own.iter().zip(theirs).enumerate() {
        if own.sent.bytes() != theirs.received.bytes()
            || own.received.bytes() != theirs.sent.bytes()
        {
            return None;
        }
        if own.sent.bytes() > 0 {
            let copy = own.sent.copy_to(&theirs.received)?;
            if peer == rank {
                pieces.own = Some(copy);
            } else {
                pieces.outgoing.push(Piece { peer, copy });
            }
        }
        if own.received.bytes() > 0 && peer != rank {
            pieces.incoming.push(Piece { peer, copy: theirs.sent.copy_to(&own.received)? });
        }
    }
    Some(pieces)
}
