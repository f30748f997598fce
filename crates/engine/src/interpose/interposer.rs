//! A communicator beside one of the program's: making it, and using it again for a later one.

use std::sync::{Arc, OnceLock};

use allcomm_device::Stream;
use allcomm_types::Result;
use bytemuck::{Pod, Zeroable};

use super::arrival::await_all;
use super::world::{WORLD, config, survey_world};
use crate::bootstrap::mpi::process::{self, watched};
use crate::bootstrap::mpi::survey::Survey;
use crate::bootstrap::start::{Bootstrap, Connected, Resolved, start};
use crate::engine::communicator::Communicator;
use crate::model::call::{Call, Collective, digest};
use crate::model::config::HostRoute;
use crate::model::route::Route;
use crate::model::settings::Settings;
use crate::progress::job::Job;
use crate::transport::comm::tags;
use crate::transport::mpi::handle::Handle;
use crate::transport::mpi::port::{self, Address, Port};
use crate::transport::mpi::runtime;

/// What a rank needs of a communicator, and after set-up what any of them does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wishes {
    /// Its arrays may be on a GPU that only MPI can reach. So it may have to decline any call, and none can be eager.
    pub has_foreign_gpu: bool,
    /// Its MPI takes CUDA's pointers, and should have the calls that we would bring to the host.
    pub has_aware_mpi: bool,
}

/// What each rank tells the others at a communicator's first call.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Introduction {
    /// The [name](Interposer::name) of a spare, or 0.
    spare: u64,
    /// In the world.
    rank: i32,
    /// Or -1 if the rank has no room.
    first_tag: i16,
    wishes: [u8; 2],
}

/// Whoever calls it, or drops it, is inside a call to MPI.
#[derive(Debug)]
pub struct Interposer {
    pub(super) world: Arc<Communicator>,
    /// On the default stream, two threads' NCCL calls could be queued in opposite orders on two ranks.
    pub(super) stream: OnceLock<Stream>,
    /// A hash of its ranks' addresses, which no other that is alive has.
    id: u64,
    is_in_one_node: bool,
    wishes: Wishes,
}

impl Interposer {
    /// Collective over the ranks of `raw`: an interposer if `has_room` on all. If all pass the same `spare`, it is that one, for the cost
    /// of one of MPI's collectives.
    ///
    /// # Safety
    /// `raw` is an intracommunicator of ranks of `MPI_COMM_WORLD`, and is live during every call on the result. The spare has the
    /// same ranks in the same order.
    pub unsafe fn new(
        raw: usize,
        has_room: bool,
        wishes: Wishes,
        spare: Option<Self>,
    ) -> Result<Option<Self>> {
        runtime::vouch_for_this_thread();
        // SAFETY: the caller's promise.
        let native = unsafe { Handle::from_raw(raw) }?;
        if native == Handle::world() {
            survey_world()?;
        }
        let (job, limits) = match spare.as_ref().map(|spare| spare.world.member()) {
            Some(member) => (member.job.clone(), member.settings.limits),
            None => (process::attach(None)?, Resolved::from(config()).settings.limits),
        };
        let first_tag =
            WORLD.get().filter(|_| has_room).and_then(|_| port::take_tags(tags::PIECES));
        let own = Introduction {
            spare: spare.as_ref().and_then(Self::name).unwrap_or(0),
            rank: job.rank as i32,
            first_tag: first_tag.map_or(-1, |tag| tag as i16),
            wishes: [wishes.has_foreign_gpu, wishes.has_aware_mpi].map(u8::from),
        };
        await_all(native, job.rank, limits);
        let all = watched(&job, limits, || native.all_gather(own))?;
        let [has_foreign_gpu, has_aware_mpi] =
            [0, 1].map(|wish| all.iter().any(|it| it.wishes[wish] != 0));
        let wishes = Wishes { has_foreign_gpu, has_aware_mpi };
        let mut spare =
            spare.filter(|_| own.spare != 0 && all.iter().all(|it| it.spare == own.spare));
        let Some((world, survey)) =
            WORLD.get().filter(|_| spare.is_none() && all.iter().all(|it| it.first_tag >= 0))
        else {
            first_tag.into_iter().for_each(port::free_tags);
            if let Some(spare) = &mut spare {
                Port::of(spare.world.member().comm())
                    .expect("an interposer is on MPI")
                    .move_to(native);
                spare.wishes = wishes;
            }
            return Ok(spare);
        };
        let address = |it: &Introduction| Address { rank: it.rank, first_tag: it.first_tag.into() };
        let addresses = Vec::from_iter(all.iter().map(address));
        let id = digest(&addresses);
        let mut bootstrap = SharedWorld { job, world: *world, survey, native, addresses };
        let world = start(&mut bootstrap, Resolved::from(config()))?;
        let is_in_one_node = world.engine()?.host().is_on(Route::Shm);
        if is_in_one_node {
            world.perform(&Call::bare(Collective::Init), |engine| {
                Ok(engine.eager().expect("the ranks share memory").set_up_backlog()?)
            })?;
        }
        Ok(Some(Self { world, stream: OnceLock::new(), id, is_in_one_node, wishes }))
    }

    /// Equal on ranks that have made the same calls on the same interposer, unless that has failed.
    fn name(&self) -> Option<u64> {
        let mut engine = self.world.engine().ok()?;
        let chain = engine.eager().map_or(0, |eager| eager.chain());
        let name = (self.id ^ chain).wrapping_add(engine.team().history.number());
        (!engine.has_ended()).then_some(name)
    }

    /// Collective: whether host calls would only be MPI's own after a comparison, which nobody has asked for,
    /// and no rank `has_gpu`.
    pub fn adds_only_checks(&self, has_gpu: impl FnOnce() -> bool) -> Result<bool> {
        let settings = &self.world.member().settings;
        let engine = self.world.engine()?;
        let is_plain = engine.host().is_on(Route::Mpi)
            && settings.host_route == HostRoute::Auto
            && !settings.reproducible;
        Ok(is_plain && engine.team().first(has_gpu().then_some(0u8))?.is_none())
    }

    /// Whether arrays on this GPU can be passed. The first that is asked about becomes this rank's.
    pub fn takes_gpu(&self, ordinal: usize) -> bool {
        self.world.member().placement.settle_on(ordinal)
    }

    /// Whether its ranks all share memory, which eager calls, varying parts, scans and located values need.
    #[inline]
    pub fn is_in_one_node(&self) -> bool {
        self.is_in_one_node
    }

    /// Those of any of its ranks.
    #[inline]
    pub fn wishes(&self) -> Wishes {
        self.wishes
    }
}

/// The start of a communicator that has only a few tags in our copy of the world.
struct SharedWorld<'a> {
    job: Arc<Job>,
    world: Handle,
    survey: &'a Survey,
    /// The program's communicator, whose ranks have these `addresses`.
    native: Handle,
    addresses: Vec<Address>,
}

impl Bootstrap for SharedWorld<'_> {
    fn job(&self, _settings: &Settings) -> Result<Arc<Job>> {
        Ok(self.job.clone())
    }

    fn connect(&mut self, _job: &Arc<Job>, settings: &Settings) -> Result<Connected> {
        let rank = self.native.rank()?;
        let port = Port::shared(self.world, self.native, self.addresses[..].into(), rank);
        let world_ranks = self.addresses.iter().map(|address| address.rank as usize);
        Ok(self.survey.connect(port, rank, world_ranks, settings))
    }

    /// The program's messages stay with its MPI.
    fn has_messages(&self) -> bool {
        false
    }
}

impl Drop for Interposer {
    fn drop(&mut self) {
        runtime::vouch_for_this_thread();
    }
}
