//! Finding the cells of a mesh whose ids are any numbers, with no rank knowing all of them.
//!
//! A hash gives each id a *home* rank. The owner of a cell sends the home a *claim*: the id, and the cell's *number*, which counts
//! the owned cells of all ranks in rank order. A rank that has a ghost sends the home its id, and the home replies with the number.
//! From there on the mesh is one that [`owners`](super::owners) knows. A home meets every claim on an id and every question about
//! it, so it also finds the ids that have two owners or none.

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, RandomState};

use allcomm_types::{Error, Result};
use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;

use crate::engine::calls::Engine;
use crate::migration::itinerary::{Itinerary, total};
use crate::model::fallible::{self, out_of_memory};
use crate::model::outcome::{Outcome, Stop};
use crate::redistribution::ways::Direction::{Backward, Forward};

/// The hash that spreads ids over their homes. Its key is new for each directory, so no set of ids is a bad one. No result
/// depends on the key.
#[derive(Clone, Copy)]
struct Homes {
    key: u64,
    ranks: usize,
}

impl Homes {
    /// Mixes the bits of an `id` as SplitMix64 does. Each step can be undone, so no two ids give one value.
    #[inline]
    fn scramble(self, id: u64) -> u64 {
        let mut bits = id ^ self.key;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }

    /// The home of each of the `ids`.
    fn of(self, ids: &[u64]) -> Result<Vec<u32>> {
        let home = |&id: &u64| (u128::from(self.scramble(id)) * self.ranks as u128) >> u64::BITS;
        fallible::collect(ids.iter().map(|id| home(id) as u32))
    }
}

/// An id that has not exactly one owner.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BadId {
    id: u64,
    /// The first rank that has claimed it, or [`NOBODY`].
    first_owner: usize,
    /// The rank of the second claim, or if there is none, the first rank that has a ghost of it.
    other_rank: usize,
}

const NOBODY: usize = usize::MAX;

impl BadId {
    fn error(self) -> Error {
        let Self { id, first_owner, other_rank } = self;
        if first_owner == NOBODY {
            let message =
                format!("rank {other_rank} has a ghost with the id {id}, which no rank owns");
            Error::invalid(message).blaming([other_rank])
        } else if first_owner == other_rank {
            let message = format!("rank {first_owner} owns two cells with the id {id}");
            Error::invalid(message).blaming([first_owner])
        } else {
            let message =
                format!("ranks {first_owner} and {other_rank} both own a cell with the id {id}");
            Error::invalid(message).blaming([first_owner, other_rank])
        }
    }
}

/// The ids that have come to their home, in the order of their senders.
struct Arrivals<'a> {
    ids: Vec<u64>,
    itinerary: &'a Itinerary,
}

impl Arrivals<'_> {
    /// The rank that has sent the id at this `position`.
    fn sender(&self, position: usize) -> usize {
        let mut end = 0;
        let has_sent_it = |&count: &usize| {
            end += count;
            position < end
        };
        self.itinerary.arrived_counts().iter().position(has_sent_it).expect("the id has arrived")
    }
}

/// What a home has to say.
struct Answers {
    /// The number of the cell that each question is about. They are of no use if any id is bad.
    numbers: Vec<usize>,
    least_bad_id: Option<BadId>,
}

impl Answers {
    /// Answers the `questions` from the `claims`, which are for the cells with the `claimed_numbers`.
    fn new(
        homes: Homes,
        claims: &Arrivals,
        claimed_numbers: &[usize],
        questions: &Arrivals,
    ) -> Result<Self> {
        let mut least_bad_id: Option<BadId> = None;
        let is_less = |id, least: Option<BadId>| least.is_none_or(|least| id < least.id);
        // The table's own hash is a weak one, so it is given scrambled ids.
        let mut claim_of = FxHashMap::default();
        claim_of.try_reserve(claims.ids.len()).map_err(out_of_memory)?;
        for (claim, &id) in claims.ids.iter().enumerate() {
            match claim_of.entry(homes.scramble(id)) {
                Entry::Vacant(vacant) => {
                    vacant.insert(claim);
                }
                Entry::Occupied(first) if is_less(id, least_bad_id) => {
                    let first_owner = claims.sender(*first.get());
                    let other_rank = claims.sender(claim);
                    least_bad_id = Some(BadId { id, first_owner, other_rank });
                }
                Entry::Occupied(_) => {}
            }
        }

        let mut numbers = fallible::with_capacity(questions.ids.len())?;
        for (question, &id) in questions.ids.iter().enumerate() {
            if let Some(&claim) = claim_of.get(&homes.scramble(id)) {
                numbers.push(claimed_numbers[claim]);
            } else if is_less(id, least_bad_id) {
                let other_rank = questions.sender(question);
                least_bad_id = Some(BadId { id, first_owner: NOBODY, other_rank });
            }
        }
        Ok(Self { numbers, least_bad_id })
    }
}

/// The number of the cell that each ghost is a copy of. All ranks call it together, inside a call on which they have agreed.
pub(super) fn ghost_numbers(
    engine: &mut Engine,
    owned_ids: &[u64],
    ghost_ids: &[u64],
) -> Outcome<Vec<usize>> {
    engine.set_up_host()?;
    let owned_counts = engine.gather_from_all(owned_ids.len())?;
    let first_number = total(&owned_counts[..engine.comm().rank]);
    let [key] = engine.greatest_of_all([RandomState::new().hash_one(()) as usize])?;
    let homes = Homes { key: key as u64, ranks: owned_counts.len() };
    let lists = || {
        let numbers = fallible::collect(first_number..first_number + owned_ids.len())?;
        Ok((numbers, homes.of(owned_ids)?, homes.of(ghost_ids)?))
    };
    let (owned_numbers, owned_homes, ghost_homes) = engine.refuse_if_any_failed(lists())?;
    let claiming = Itinerary::new(engine, owned_homes)?;
    let asking = Itinerary::new(engine, ghost_homes)?;

    // SAFETY: all ranks have just made both itineraries together, and take these steps in this order.
    let answers = unsafe {
        let claimed_numbers = claiming.carry(engine, Forward, Ok(&owned_numbers[..]))?;
        drop(owned_numbers);
        let claims =
            Arrivals { ids: claiming.carry(engine, Forward, Ok(owned_ids))?, itinerary: &claiming };
        let questions =
            Arrivals { ids: asking.carry(engine, Forward, Ok(ghost_ids))?, itinerary: &asking };
        Answers::new(homes, &claims, &claimed_numbers, &questions)
    };
    refuse_bad_ids(engine, answers.as_ref().ok().and_then(|answers| answers.least_bad_id))?;
    let numbers = answers.as_ref().map(|answers| &answers.numbers[..]).map_err(Error::clone);
    // SAFETY: all ranks have made the itinerary together, and have all found no bad id.
    unsafe { asking.carry(engine, Backward, numbers) }
}

/// Collective. Refuses the call if any rank has found a bad id. The error names the least, so it is the same in every run.
fn refuse_bad_ids(engine: &mut Engine, own: Option<BadId>) -> Outcome<()> {
    if !engine.holds_anywhere(own.is_some())? {
        return Ok(());
    }
    // The least id is the greatest once all bits are flipped.
    let flipped = |bad: BadId| !bad.id as usize;
    let [greatest] = engine.greatest_of_all([own.map_or(0, flipped)])?;
    let least = engine.team().first(own.filter(|&bad| flipped(bad) == greatest))?;
    let (_, bad) = least.expect("some rank has found it");
    Err(Stop::Refused(bad.error()))
}

#[test]
fn ids_with_any_stride_are_spread_evenly() {
    const IDS_PER_HOME: usize = 1000;
    let mut random = fastrand::Rng::with_seed(1);
    for ranks in [2, 7, 16] {
        for stride in [1, ranks as u64, 1000, 1 << 16, 1 << 32, (1 << 32) + 1, 1 << 50] {
            let ids = Vec::from_iter((0..(ranks * IDS_PER_HOME) as u64).map(|step| step * stride));
            let mut counts = vec![0; ranks];
            for home in (Homes { key: random.u64(..), ranks }).of(&ids).unwrap() {
                counts[home as usize] += 1;
            }
            let is_even = |count: &usize| count.abs_diff(IDS_PER_HOME) < IDS_PER_HOME / 6;
            assert!(counts.iter().all(is_even), "a stride of {stride} gives {counts:?}");
        }
    }
}
