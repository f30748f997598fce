//! Every device route with ranks as threads and as processes, on a simulated GPU and on a real one.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use allcomm::DeviceRoute::{Ipc, IpcNccl, Nccl, Peer, Staged};
use allcomm::{Communicator, Config, DeviceRoute, Halo, Result, Stream};
use allcomm_device::Words;
use allcomm_device::driver::Flag;
use allcomm_launch::{Job, in_rank};
use allcomm_sim::Sim;

/// A job on a real GPU. NCCL accepts ranks that share one if it takes them for different hosts.
pub fn gpu_job(ranks: usize, route: &str) -> Job {
    let mut job = Job::new(ranks).env("ALLCOMM_DEVICE_ROUTE", route);
    job = job.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
    for rank in 0..ranks {
        job = job.rank_env(rank, "NCCL_HOSTID", format!("rank-{rank}"));
    }
    job
}

/// A node of several simulated GPUs, which the stand-in for NCCL joins. Its ranks are threads.
pub struct SimulatedNode {
    pub gpus: Vec<Sim>,
    ranks: usize,
    per_gpu: usize,
}

impl SimulatedNode {
    /// Makes a GPU for every `per_gpu` of the `ranks`.
    pub fn new(ranks: usize, per_gpu: usize) -> Self {
        let numbers = 0..ranks.div_ceil(per_gpu);
        let gpus = numbers.map(|gpu| Sim::numbered(gpu as u64, gpu as u8)).collect();
        Self { gpus, ranks, per_gpu }
    }

    /// Settings that give each rank its GPU.
    pub fn config(&self) -> Config {
        self.added_to(Config::new())
    }

    fn added_to(&self, config: Config) -> Config {
        let devices = (0..self.ranks).map(|rank| self.gpus[rank / self.per_gpu].device());
        config.open_devices(devices.collect()).open_nccl(allcomm_sim::nccl())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gpu {
    Simulated,
    Real,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RanksAre {
    Threads,
    Processes,
}

/// A device route, with the ranks and the kind of GPU to run it on.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub route: DeviceRoute,
    pub ranks: usize,
    /// Each group of this many ranks acts as if it had a GPU of its own.
    pub per_gpu: usize,
    pub ranks_are: RanksAre,
    pub gpu: Gpu,
}

pub const PEER_ON_ONE_GPU: Setting = Setting::threads(Peer, 4);
pub const PEER_ON_THREE_GPUS: Setting = Setting::threads(Peer, 3).sharing_by(1);
pub const IPC_THREADS: Setting = Setting::threads(Ipc, 3);
pub const STAGED_THREADS: Setting = Setting::threads(Staged, 3);
pub const IPC_PROCESSES: Setting = Setting::processes(Ipc, 3);
pub const STAGED_PROCESSES: Setting = Setting::processes(Staged, 2);
pub const NCCL_THREADS: Setting = Setting::threads(Nccl, 3).sharing_by(1);
pub const REAL_NCCL: Setting = Setting::processes(Nccl, 2).real();
pub const REAL_IPC_NCCL: Setting = Setting::processes(IpcNccl, 3).sharing_by(2).real();

pub const SIMULATED: &[Setting] = &[
    PEER_ON_ONE_GPU,
    PEER_ON_THREE_GPUS,
    IPC_THREADS,
    STAGED_THREADS,
    IPC_PROCESSES,
    STAGED_PROCESSES,
    NCCL_THREADS,
    Setting::threads(IpcNccl, 3).sharing_by(2),
];

/// The simulated settings whose ranks are threads and whose routes don't use NCCL.
pub const THREADS_WITHOUT_NCCL: &[Setting] =
    &[PEER_ON_ONE_GPU, PEER_ON_THREE_GPUS, IPC_THREADS, STAGED_THREADS];

pub const REAL: &[Setting] = &[
    PEER_ON_ONE_GPU.real(),
    PEER_ON_THREE_GPUS.real(),
    STAGED_THREADS.real(),
    IPC_PROCESSES.real(),
    STAGED_PROCESSES.real(),
    REAL_NCCL,
    REAL_IPC_NCCL,
    Setting::processes(Peer, 2).sharing_by(1).real(),
];

impl Setting {
    /// Threads that share one simulated GPU.
    pub const fn threads(route: DeviceRoute, ranks: usize) -> Self {
        Self { route, ranks, per_gpu: ranks, ranks_are: RanksAre::Threads, gpu: Gpu::Simulated }
    }

    /// Processes that share one simulated GPU.
    const fn processes(route: DeviceRoute, ranks: usize) -> Self {
        Self { ranks_are: RanksAre::Processes, ..Self::threads(route, ranks) }
    }

    const fn sharing_by(self, per_gpu: usize) -> Self {
        Self { per_gpu, ..self }
    }

    pub const fn real(self) -> Self {
        Self { gpu: Gpu::Real, ..self }
    }

    pub fn has_threads(self) -> bool {
        self.ranks_are == RanksAre::Threads
    }

    /// Whether the route's calls can be captured in a graph.
    pub fn captures(self) -> bool {
        matches!(self.route, Peer | Nccl)
    }

    fn added_to(self, config: Config) -> Config {
        let config = config.device_route(self.route).ranks_per_gpu(self.per_gpu);
        if self.gpu == Gpu::Real {
            return config;
        }
        if matches!(self.route, Nccl | IpcNccl) {
            return SimulatedNode::new(self.ranks, self.per_gpu).added_to(config);
        }
        config.open_device(Sim::sharing(self.ranks as u64).device())
    }

    pub fn job(self) -> Job {
        match self.gpu {
            Gpu::Real => gpu_job(self.ranks, "auto"),
            Gpu::Simulated => Job::new(self.ranks),
        }
    }

    /// Makes the communicator of a rank of the [`job`](Self::job).
    pub fn join(self, config: Config) -> Communicator {
        allcomm::init_with(self.added_to(config)).unwrap()
    }

    /// Runs `body` on threads of this process, and returns the outcome of their job.
    pub fn on_threads(self, config: Config, body: impl Fn(Communicator) + Sync) -> Result<()> {
        super::try_on_threads(self.ranks, self.added_to(config), &body)
    }

    /// Runs `body` on every rank. A hang becomes a failure after half a minute.
    pub fn run(self, config: Config, body: impl Fn(Communicator) + Sync) {
        let config = config.timeout(Duration::from_secs(30));
        if !in_rank() {
            eprintln!("{self:?}");
        }
        match self.ranks_are {
            RanksAre::Processes => self.job().test(|| body(self.join(config))),
            // A rank passes through here on the way to its own launch.
            RanksAre::Threads if in_rank() => {}
            RanksAre::Threads => self.on_threads(config, body).unwrap(),
        }
    }
}

/// Holds a stream as a long kernel would, until it is dropped.
pub struct Gate(Words);

impl Gate {
    pub fn new(stream: &Stream) -> Self {
        Self(Words::new(stream.device(), 4).unwrap())
    }

    pub fn hold(&self, stream: &Stream) {
        let wait = [Flag::WaitValue { word: self.0.on_device(0), value: 1 }];
        // SAFETY: the stream is live, and unpinning the word waits for it.
        unsafe { stream.device().driver().signal(&wait, stream.raw()) }.unwrap();
    }

    pub fn open(&self) {
        self.0.at(0).store(1, SeqCst);
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
    }
}

/// A halo in which each rank owns `len` cells, and needs those of the next rank.
pub fn ring(world: &Communicator, len: usize) -> Halo<u64> {
    let next = (world.rank() + 1) % world.size() * len;
    Halo::indexed(world, len, &Vec::from_iter(next..next + len)).unwrap()
}

/// A new stream on the GPU of `world`.
pub fn new_stream(world: &Communicator) -> Stream {
    world.device().unwrap().new_stream().unwrap()
}
