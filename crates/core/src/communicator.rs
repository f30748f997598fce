//! The communicator: making one, and what it knows without asking the other ranks.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use allcomm_device::Device;
use allcomm_types::Result;

use crate::call::{Call, Collective, digest};
use crate::config::{self, Config, DeviceRoute};
use crate::engine::{Engine, Facts};
use crate::link::watch::Watch;
use crate::link::{lock, registry};
use crate::mpi::runtime;
use crate::mpi::{Comm, ffi};
use crate::placement::Placement;
use crate::queue::Queue;
use crate::record::Stats;
use crate::timeline;
use crate::topology::Topology;

/// Joins all the ranks that the launcher started. Without a launcher, that is this process alone.
///
/// All ranks call it together. It starts MPI unless the program already has, and then ends it when
/// the process exits. It may be called again, for another communicator of all ranks.
pub fn init() -> Result<Communicator> {
    init_with(Config::new())
}

/// [`init`], with settings that win over the environment's.
pub fn init_with(config: Config) -> Result<Communicator> {
    // Two threads must not duplicate `MPI_COMM_WORLD` at once.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _guard = lock(&ONE_AT_A_TIME);
    // SAFETY: `adopt` starts MPI before it uses the handle, which is then live until the end.
    unsafe { Communicator::adopt(ffi::RSMPI_COMM_WORLD, config) }
}

/// A group of ranks that make collective calls together.
///
/// All ranks must make the same collective calls in the same order. They compare each call before
/// any buffer is written: if the calls differ, or one rank's arguments are wrong, every rank gets
/// an error, and the communicator still works. If a rank leaves or stops, the others get an error
/// instead of waiting for ever, and every later call fails.
///
/// It can move to another thread, but not be shared between threads:
///
/// ```compile_fail,E0277
/// fn share(_: &impl Sync) {}
/// share(&allcomm::init().unwrap());
/// ```
///
/// Dropping it never waits for another rank.
pub struct Communicator {
    pub(crate) shared: Arc<Shared>,
    not_sync: PhantomData<Cell<()>>,
}

pub(crate) struct Shared {
    pub facts: Arc<Facts>,
    /// Locked for the length of a call, which also keeps the exit handler out.
    engine: Mutex<Engine>,
    pub queue: Arc<Queue>,
    /// The statistics from before the queued call that has the engine, which may wait for long.
    stats_before: Mutex<Stats>,
}

impl Shared {
    #[inline]
    pub fn engine(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().unwrap_or_else(|poisoned| {
            let mut engine = poisoned.into_inner();
            engine.poison();
            engine
        })
    }

    /// The engine, for a queued call.
    pub fn engine_in_background(&self) -> MutexGuard<'_, Engine> {
        let (mut stats, engine) = (lock(&self.stats_before), self.engine());
        *stats = engine.stats();
        engine
    }
}

// A call that a panic cut short must not be reported to the others as complete.
impl Drop for Shared {
    fn drop(&mut self) {
        drop(self.engine());
        self.queue.close();
    }
}

impl registry::Owner for Shared {
    fn try_close(&self) {
        if !self.queue.is_empty() {
            return;
        }
        match self.engine.try_lock() {
            Ok(mut engine) => engine.close("exited"),
            Err(TryLockError::Poisoned(poisoned)) => {
                let mut engine = poisoned.into_inner();
                engine.poison();
                engine.close("panicked");
            }
            Err(TryLockError::WouldBlock) => {}
        }
    }
}

impl Communicator {
    /// A communicator of the ranks of `parent`.
    ///
    /// # Safety
    /// `parent` is a live intracommunicator once MPI is started.
    pub(crate) unsafe fn adopt(parent: ffi::MPI_Comm, config: Config) -> Result<Self> {
        let during_init = |error: allcomm_types::Error| error.during(Collective::Init);
        let _opening = registry::Opening::new();
        runtime::attach().map_err(during_init)?;
        // A rank whose settings are bad carries on with the defaults, to tell the others.
        let resolved = config.resolve(config::environment);
        let settings = resolved.clone().unwrap_or_default();
        let mut origin = 0;
        let mut survey = || {
            let watch = Watch::new(settings.limits());
            // SAFETY: the caller's promise.
            let comm = unsafe { Comm::duplicate(parent, watch) }?;
            let node = comm.split_by_node()?;
            let leaders = comm.all_gather(&[node.broadcast(comm.rank() as u32, 0)?])?;
            let topology = Topology::new(comm.rank(), leaders.into_iter());
            let placement = Placement::survey(&node, settings.device.clone())?;
            origin = comm.broadcast(timeline::now(), 0)?;
            Ok(Facts::new(
                comm,
                Arc::new(settings.clone()),
                Arc::new(topology),
                Arc::new(placement),
            ))
        };
        let world = Self::new(survey().map_err(during_init)?);
        let needs_route = settings.device_route != DeviceRoute::Auto;
        let local = resolved.and_then(|_| match needs_route || settings.device.is_some() {
            true => world.shared.facts.placement.device().map(drop),
            false => Ok(()),
        });
        let trace = |path| timeline::start(path, origin, world.local_rank() == 0);
        let local = local.and_then(|()| settings.trace.as_deref().map_or(Ok(()), trace));
        if settings.stats {
            allcomm_types::trace::start_timing();
            world.shared.facts.link.mailbox().reports_waits =
                world.rank() == 0 && world.size() == runtime::get().ranks;
        }
        let common = settings.common();
        let call = Call { digest: digest(&common) as u32, ..Call::bare(Collective::Init) };
        world.engine().perform(&call, |engine| {
            engine.agree(&call, local, &common)?;
            engine.set_up_host()?;
            if needs_route { engine.set_up_devices().map(drop) } else { Ok(()) }
        })?;
        Ok(world)
    }

    pub(crate) fn new(facts: Facts) -> Self {
        registry::collect_some();
        facts.link.comm.watch().connect(&facts.link);
        let facts = Arc::new(facts);
        let engine = Mutex::new(Engine::new(facts.clone()));
        let shared = Arc::new(Shared {
            facts,
            engine,
            queue: Arc::default(),
            stats_before: Mutex::default(),
        });
        registry::open(Arc::<Shared>::downgrade(&shared));
        Self { shared, not_sync: PhantomData }
    }

    /// The engine, for a blocking call, which comes after those that have been started.
    #[inline]
    pub(crate) fn engine(&self) -> MutexGuard<'_, Engine> {
        if !self.shared.queue.is_empty() {
            self.shared.queue.drain();
        }
        self.shared.engine()
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shared.facts.link.comm.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.shared.facts.link.comm.size()
    }

    /// This rank's number among this communicator's ranks on its node.
    pub fn local_rank(&self) -> usize {
        self.shared.facts.topology.local_rank()
    }

    /// The number of this communicator's ranks on this rank's node.
    pub fn local_size(&self) -> usize {
        self.shared.facts.topology.neighbours().len()
    }

    /// The number of nodes that the ranks are on.
    pub fn node_count(&self) -> usize {
        self.shared.facts.topology.nodes()
    }

    /// This rank's GPU, on which its device arrays must be. It is opened when first asked for; see
    /// [`Config::device`] for which it is. Not a collective call.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable), naming what was looked for, if there is no
    /// CUDA driver or no GPU.
    pub fn device(&self) -> Result<Device> {
        self.shared.facts.placement.device().cloned()
    }

    /// This rank's collectives so far, by route. Not a collective call.
    pub fn stats(&self) -> Stats {
        let before = lock(&self.shared.stats_before);
        match self.shared.engine.try_lock() {
            Err(TryLockError::WouldBlock) => before.clone(),
            Err(TryLockError::Poisoned(engine)) => engine.get_ref().stats(),
            Ok(engine) => engine.stats(),
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
