//! Ranks as the processes of one node, with no MPI. Each makes a [`Listener`], and they pass the addresses round by any means.
//!
//! Each such communicator is a job of its own, so any processes can form one while the others do something else.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::time::{Duration, Instant};
use std::{fs, thread};

use allcomm_shm::{Offer, SocketName};
use allcomm_types::process::Origin;
use allcomm_types::trace::Recorder;
use allcomm_types::{Error, ErrorKind, Result, lock};
use bytemuck::{Pod, Zeroable};

use super::communicator::Communicator;
use super::join::{join, resolve};
use crate::model::call::{Collective, digest};
use crate::model::config::Config;
use crate::model::placement::{Placement, cpu_mask, sharers};
use crate::model::protocol::{self, PROTOCOL};
use crate::model::topology::Topology;
use crate::progress::job::Job;
use crate::progress::member::Member;
use crate::progress::watchdog;
use crate::sys::interrupt;
use crate::sys::limits::Limits;
use crate::sys::output::warn;
use crate::transport::comm::{Carrier, Comm};
use crate::transport::sockets::Switch;

/// How long an exiting process waits for others, except to take its messages. It may be failing, and they may be waiting for its end.
const GRACE: Duration = Duration::from_secs(5);

/// The jobs that have yet to end.
static RUNNING: Mutex<Vec<Arc<Running>>> = Mutex::new(Vec::new());

/// The first failure or loss of a job that has ended.
static PAST_FAILURE: OnceLock<Error> = OnceLock::new();

/// Where the first job was made.
static ORIGIN: OnceLock<Origin> = OnceLock::new();

/// The most ranks that any job has found on this process's cores. They are there for a smaller one too.
static SHARERS: AtomicUsize = AtomicUsize::new(0);

/// Those of this process. A forked child has none, and may have the lock held for ever.
fn running() -> Vec<Arc<Running>> {
    ORIGIN.get().filter(|it| !it.is_inherited()).map_or_else(Vec::new, |_| lock(&RUNNING).clone())
}

struct Running {
    job: Arc<Job>,
    switch: Arc<Switch>,
    placement: Arc<Placement>,
    limits: Limits,
    warned: Once,
    reported: Once,
}

impl Running {
    /// Closes what it can, and returns whether a process that has `waited` so long may exit.
    fn lets_go(&self, waited: Duration) -> bool {
        let job = &self.job;
        // A close notice that is still in its socket may say that a message of this rank's was never received.
        self.switch.catch_up();
        let is_closed = job.close_open();
        job.progress();
        job.collect(usize::MAX);
        if job.failure.get().is_some() {
            return true;
        }
        if job.owes_nothing() {
            // Other ranks' kernels may be reading this one's memory until they have closed too.
            let is_free =
                if self.placement.has_device() { job.is_over() } else { job.cleanup.is_done() };
            return (is_closed && is_free) || waited > GRACE;
        }
        let rank = job.rank;
        let what = "at its exit for its messages to be taken";
        if let Some(limit) = self.limits.warn_after.filter(|&limit| waited > limit) {
            self.warned.call_once(|| warn(&format!("rank {rank} has waited {limit:?} {what}")));
        }
        let Some(limit) = self.limits.timeout.filter(|&limit| waited > limit) else { return false };
        let message = format!(
            "rank {rank} gave up after {limit:?} (ALLCOMM_TIMEOUT) of waiting {what}, so they are lost"
        );
        warn(&message);
        job.fail(&Error::new(ErrorKind::Timeout, message));
        true
    }

    fn report(&self) {
        self.reported.call_once(|| {
            self.job.write_timeline();
            self.job.print_report();
        });
        if let Some(cause) = self.job.failure.get().or(self.job.losses.first()) {
            PAST_FAILURE.get_or_init(|| cause.clone());
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Address {
    /// The build's [`PROTOCOL`] is the first byte, here as in every other build.
    protocol: [u8; 8],
    /// Of the kernel and the network namespace, in which a socket's name holds.
    node: u64,
    name: SocketName,
    cpus: [u64; 16],
}

/// One rank's socket, to which only the same user's processes can connect.
#[derive(Debug)]
pub struct Listener(Offer);

impl Listener {
    /// Starts to listen.
    pub fn new() -> Result<Self> {
        ORIGIN.get_or_init(Origin::here).check()?;
        Offer::new().map(Self)
    }

    fn own(&self) -> Address {
        let node = (
            fs::read("/proc/sys/kernel/random/boot_id").ok(),
            fs::read_link("/proc/self/ns/net").ok(),
        );
        Address {
            protocol: [PROTOCOL; 8],
            node: digest(node),
            name: self.0.name(),
            cpus: cpu_mask(),
        }
    }

    /// What the other ranks need to know.
    pub fn address(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.own()).into()
    }

    fn parse(addresses: &[Vec<u8>]) -> Result<Vec<Address>> {
        protocol::compare(addresses.iter().map(|bytes| bytes.first().copied().unwrap_or(0)))?;
        let parse = |(rank, bytes): (usize, &Vec<u8>)| {
            bytemuck::try_pod_read_unaligned::<Address>(bytes).map_err(|_| {
                let message = format!("what rank {rank} has given is not an address of allcomm's");
                Error::new(ErrorKind::Mismatch, message).blaming([rank])
            })
        };
        addresses.iter().enumerate().map(parse).collect()
    }

    /// The ranks among those at `addresses` that are on another node.
    pub fn out_of_reach(&self, addresses: &[Vec<u8>]) -> Result<Vec<usize>> {
        let all = Self::parse(addresses)?;
        let node = self.own().node;
        Ok((0..all.len()).filter(|&rank| all[rank].node != node).collect())
    }

    /// Joins the ranks that have these `addresses`, this one's among them. They may be only some of the launcher's, so
    /// errors give their `world_ranks` too, and a rank takes the GPU that it would have in the world.
    ///
    /// # Panics
    /// Unless there is one for each address.
    pub fn join_group(
        &self,
        addresses: &[Vec<u8>],
        world_ranks: &[usize],
        config: Config,
    ) -> Result<Communicator> {
        assert_eq!(addresses.len(), world_ranks.len());
        let during = |error: Error| error.during(Collective::Init);
        let all = Self::parse(addresses).map_err(during)?;
        let (mut settings, resolved) = resolve(config);
        let names = Vec::from_iter(all.iter().map(|it| it.name));
        let absent = || during(Error::invalid("another process has been given this one's rank"));
        let rank = names.iter().position(|&name| name == self.0.name()).ok_or_else(absent)?;
        let switch =
            Switch::connect(&self.0, (rank, &names), settings.limits.timeout).map_err(during)?;
        let found = sharers(&all[rank].cpus, all.iter().map(|it| &it.cpus[..]));
        let earlier = SHARERS.fetch_max(found, Relaxed);
        // A process has one timeline, which its first job writes.
        settings.trace.take_if(|_| earlier > 0);
        let job = Job::new((rank, all.len()), Recorder::of_process(), Arc::default());
        let placement =
            Arc::new(Placement::new(world_ranks[rank], found.max(earlier), &settings, false));
        let ranks = (0..all.len() as u32).collect();
        let mut comm = Comm::new(Carrier::Sockets(switch.clone()), rank, ranks, settings.limits);
        comm.launched_ranks = Some(world_ranks.into());
        let topology = Arc::new(Topology::new(rank, all.iter().map(|_| 0)));
        let limits = settings.limits;
        let [warned, reported] = [Once::new(), Once::new()];
        let member =
            Member::new(job.clone(), comm, Arc::new(settings), topology, placement.clone());
        let running =
            Arc::new(Running { job: job.clone(), switch, placement, limits, warned, reported });
        lock(&RUNNING).push(running.clone());
        job.opening(|| {
            let builder = thread::Builder::new().name("allcomm-watch".into());
            let spawned = builder.spawn(move || serve(running));
            spawned.map_err(|error| during(Error::io("starting the watchdog thread", error)))?;
            join(member, resolved, true, |_| Ok(()))
        })
    }
}

/// Watches over a job until every rank has left all its communicators.
fn serve(running: Arc<Running>) {
    let job = &running.job;
    watchdog::run(std::slice::from_ref(job), || (job.collect(usize::MAX), job.is_over()).1);
    running.report();
    running.switch.shut();
    lock(&RUNNING).retain(|other| !Arc::ptr_eq(other, &running));
}

/// Ends all of the process's communicators, and tells the other ranks that this one `failed` in that way. It ends an MPI job.
pub fn fail_all(failed: &str) {
    for Running { job, .. } in running().iter().map(Arc::as_ref) {
        job.break_open(&Error::new(ErrorKind::Io, failed));
    }
    #[cfg(feature = "mpi")]
    super::processes::fail(failed);
}

/// At the process's exit: closes the communicators that have no MPI, and waits until the other ranks need nothing more from this one.
///
/// # Errors
/// The process must exit with a failure: a job has seen a timeout or a death, or has lost data, or a signal has come.
pub fn wind_down() -> Result<()> {
    let running = running();
    let start = Instant::now();
    loop {
        if running.iter().filter(|running| !running.lets_go(start.elapsed())).count() == 0 {
            let cause = Error::new(ErrorKind::Io, "it has exited with calls under way");
            for running in &running {
                if running.job.give_up_open(&cause) && running.job.failure.get().is_none() {
                    running.job.losses.add(cause.clone());
                }
                running.report();
            }
            let is_own = ORIGIN.get().is_some_and(|origin| !origin.is_inherited());
            return PAST_FAILURE.get().filter(|_| is_own).cloned().map_or(Ok(()), Err);
        }
        interrupt::check()?;
        thread::sleep((start.elapsed() / 16).min(Duration::from_millis(5)));
    }
}
