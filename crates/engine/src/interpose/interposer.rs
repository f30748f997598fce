//! A communicator beside one of the program's: making it, and using it again for a later one.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use allcomm_device::Stream;
use allcomm_types::Result;
use bytemuck::{Pod, Zeroable};

use super::arrival::await_all;
use super::started::StartedCalls;
use super::typed_plans::TypedPlans;
use super::world::{SurveyedWorld, WORLD, config, default_limits, survey_world};
use crate::bootstrap::mpi::process::{self, watched};
use crate::bootstrap::start::{Bootstrap, Connected, Resolved, start};
use crate::engine::communicator::Communicator;
use crate::model::call::{Call, digest};
use crate::model::collective::Collective;
use crate::model::config::HostRoute;
use crate::model::route::Route;
use crate::model::settings::Settings;
use crate::progress::job::Job;
use crate::transport::comm::tags;
use crate::transport::mpi::handle::Handle;
use crate::transport::mpi::port::{self, Address, MpiTransport};
use crate::transport::mpi::runtime::{self, Start};

/// What a rank's process and its MPI can do with GPUs. In an interposer, each flag is set if it is on any rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuSupport {
    /// The rank's arrays may be on a GPU that only MPI can reach. So it may have to decline any call,
    /// and none can be eager.
    pub has_foreign_gpu: bool,
    /// The rank's MPI takes CUDA's pointers, and should have the calls that we would bring to the host.
    pub has_aware_mpi: bool,
}

/// What each rank tells the others when a communicator is set up.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Introduction {
    /// The [fingerprint](Interposer::fingerprint) of the rank's spare interposer, or [`NO_SPARE`].
    spare: u64,
    world_rank: i32,
    /// The first of the tags that the rank has taken, or [`NO_TAGS`] if it has no room.
    first_tag: i16,
    has_foreign_gpu: u8,
    has_aware_mpi: u8,
}

const NO_SPARE: u64 = 0;
const NO_TAGS: i16 = -1;

/// One of our communicators, beside one of the program's. Whoever calls it, or drops it, is inside a
/// call to MPI.
#[derive(Debug)]
pub struct Interposer {
    pub(super) communicator: Arc<Communicator>,
    /// The stream of its device calls. On the default stream, two threads' NCCL calls could be queued
    /// in opposite orders on two ranks.
    pub(super) stream: OnceLock<Stream>,
    /// Its non-blocking calls, if its ranks are in one node.
    pub(super) started: Option<Arc<StartedCalls>>,
    pub(super) typed_plans: RefCell<TypedPlans>,
    /// A hash of its ranks' addresses, which no other interposer that is alive has.
    id: u64,
    is_in_one_node: bool,
    gpu_support: GpuSupport,
}

impl Interposer {
    /// Collective over the ranks of the MPI communicator `raw`. Returns an interposer if every rank
    /// `has_room` for one.
    ///
    /// A `spare` is an interposer whose own communicator has been freed. If all ranks pass the same
    /// one, it is used again, for the cost of one of MPI's collectives.
    ///
    /// # Safety
    /// `raw` is an intracommunicator of ranks of `MPI_COMM_WORLD`, and is live during every call on
    /// the result. The spare has the same ranks in the same order.
    pub unsafe fn new(
        raw: usize,
        has_room: bool,
        gpu_support: GpuSupport,
        mut spare: Option<Self>,
    ) -> Result<Option<Self>> {
        runtime::vouch_for_this_thread();
        // SAFETY: the caller keeps the communicator live whenever the handle is used.
        let native = unsafe { Handle::from_raw(raw) }?;
        if native == Handle::world() {
            survey_world()?;
        }
        let (job, limits) = match spare.as_ref().map(|spare| spare.communicator.member()) {
            Some(member) => (member.job.clone(), member.settings.limits),
            None => (process::attach(Start::Never)?, default_limits()),
        };
        let may_take_tags = has_room && WORLD.get().is_some();
        let first_tag = if may_take_tags { port::take_tags(tags::PIECES) } else { None };
        let own = Introduction {
            spare: spare.as_ref().and_then(Self::fingerprint).unwrap_or(NO_SPARE),
            world_rank: job.rank as i32,
            first_tag: first_tag.map_or(NO_TAGS, |tag| tag as i16),
            has_foreign_gpu: gpu_support.has_foreign_gpu.into(),
            has_aware_mpi: gpu_support.has_aware_mpi.into(),
        };
        await_all(native, job.rank, limits);
        let all = watched(&job, limits, || native.all_gather(own))?;
        let gpu_support = GpuSupport {
            has_foreign_gpu: all.iter().any(|rank| rank.has_foreign_gpu != 0),
            has_aware_mpi: all.iter().any(|rank| rank.has_aware_mpi != 0),
        };
        let all_have_spare =
            own.spare != NO_SPARE && all.iter().all(|rank| rank.spare == own.spare);
        let all_have_tags = all.iter().all(|rank| rank.first_tag != NO_TAGS);
        if !all_have_spare {
            spare = None;
        }
        if spare.is_none() && all_have_tags {
            return Self::start_new(job, native, &all, gpu_support).map(Some);
        }
        if let Some(first_tag) = first_tag {
            port::free_tags(first_tag);
        }
        Ok(spare.map(|spare| spare.moved_to(native, gpu_support)))
    }

    /// Collective: starts a communicator of ranks that have `all` taken tags.
    fn start_new(
        job: Arc<Job>,
        native: Handle,
        all: &[Introduction],
        gpu_support: GpuSupport,
    ) -> Result<Self> {
        let world = WORLD.get().expect("a rank takes tags only once the world is surveyed");
        let address_of = |rank: &Introduction| Address {
            rank: rank.world_rank,
            first_tag: rank.first_tag.into(),
        };
        let addresses = Vec::from_iter(all.iter().map(address_of));
        let id = digest(&addresses);
        let mut bootstrap = SharedWorld { job, world, native, addresses };
        let communicator = start(&mut bootstrap, Resolved::from(config()))?;
        let is_in_one_node = communicator.engine()?.host().is_on(Route::Shm);
        let mut started = None;
        if is_in_one_node {
            started = communicator.perform(&Call::bare(Collective::Init), |engine| {
                engine.eager().expect("the ranks share memory").set_up_backlog()?;
                Ok(StartedCalls::set_up(engine.team())?)
            })?;
        }
        Ok(Self {
            communicator,
            stream: OnceLock::new(),
            started,
            typed_plans: RefCell::default(),
            id,
            is_in_one_node,
            gpu_support,
        })
    }

    /// Puts a spare beside the program's communicator `native`.
    fn moved_to(mut self, native: Handle, gpu_support: GpuSupport) -> Self {
        let port =
            MpiTransport::of(self.communicator.member().comm()).expect("an interposer is on MPI");
        port.move_to(native);
        self.gpu_support = gpu_support;
        self
    }

    /// Returns a number that is equal on ranks that have made the same calls on the same interposer,
    /// or `None` if that has failed.
    fn fingerprint(&self) -> Option<u64> {
        let mut engine = self.communicator.engine().ok()?;
        if engine.has_ended() {
            return None;
        }
        Some((self.id ^ engine.eager_chain()).wrapping_add(engine.team().history.number()))
    }

    /// Collective: whether host calls would only be MPI's own after a comparison, which nobody has
    /// asked for, and no rank `has_gpu`.
    pub fn adds_only_checks(&self, has_gpu: impl FnOnce() -> bool) -> Result<bool> {
        let settings = &self.communicator.member().settings;
        let engine = self.communicator.engine()?;
        let is_plain = engine.host().is_on(Route::Mpi)
            && settings.host_route == HostRoute::Auto
            && !settings.reproducible;
        Ok(is_plain && engine.team().first_where(has_gpu())?.is_none())
    }

    /// Whether arrays on this GPU can be passed. The first GPU that is asked about becomes this rank's.
    pub fn takes_gpu(&self, ordinal: usize) -> bool {
        self.communicator.member().placement.settle_on(ordinal)
    }

    /// Whether its ranks all share memory, which eager calls and
    /// [some others](super::CommonArguments::needs_shared_memory) need.
    #[inline]
    pub fn is_in_one_node(&self) -> bool {
        self.is_in_one_node
    }

    /// Returns what any of its ranks can do with GPUs.
    #[inline]
    pub fn gpu_support(&self) -> GpuSupport {
        self.gpu_support
    }
}

/// The start of a communicator that has only a few tags in our copy of the world.
struct SharedWorld<'a> {
    job: Arc<Job>,
    world: &'a SurveyedWorld,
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
        let port =
            MpiTransport::shared(self.world.handle, self.native, self.addresses[..].into(), rank);
        let world_ranks = self.addresses.iter().map(|address| address.rank as usize);
        Ok(self.world.survey.connect(port, rank, world_ranks, settings))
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
