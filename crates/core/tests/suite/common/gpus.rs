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
    let job = Job::new(ranks).env("ALLCOMM_DEVICE_ROUTE", route);
    let job = job.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
    (0..ranks).fold(job, |job, rank| job.rank_env(rank, "NCCL_HOSTID", format!("rank-{rank}")))
}

/// Gives each `per_gpu` of so many `ranks`, which are threads, a simulated GPU, and joins those by the stand-in NCCL.
pub fn with_gpus(config: Config, ranks: usize, per_gpu: usize) -> (Config, Vec<Sim>) {
    let gpus = 0..ranks.div_ceil(per_gpu);
    let sims: Vec<_> = gpus.map(|gpu| Sim::numbered(gpu as u64, gpu as u8)).collect();
    let devices = (0..ranks).map(|rank| sims[rank / per_gpu].device()).collect();
    (config.open_devices(devices).open_nccl(allcomm_sim::nccl()), sims)
}

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub route: DeviceRoute,
    pub ranks: usize,
    /// So many act as if they had a GPU of their own.
    pub per_gpu: usize,
    pub are_threads: bool,
    pub is_real: bool,
}

const fn simulated(route: DeviceRoute, ranks: usize, per_gpu: usize, are_threads: bool) -> Setting {
    Setting { route, ranks, per_gpu, are_threads, is_real: false }
}

const fn real(route: DeviceRoute, ranks: usize, per_gpu: usize, are_threads: bool) -> Setting {
    Setting { is_real: true, ..simulated(route, ranks, per_gpu, are_threads) }
}

pub const SIMULATED: &[Setting] = &[
    simulated(Peer, 4, 4, true),
    simulated(Peer, 3, 1, true),
    simulated(Ipc, 3, 3, true),
    simulated(Staged, 3, 3, true),
    simulated(Ipc, 3, 3, false),
    simulated(Staged, 2, 2, false),
    simulated(Nccl, 3, 1, true),
    simulated(IpcNccl, 3, 2, true),
];

pub const REAL: &[Setting] = &[
    real(Peer, 4, 4, true),
    real(Peer, 3, 1, true),
    real(Staged, 3, 3, true),
    real(Ipc, 3, 3, false),
    real(Staged, 2, 2, false),
    real(Nccl, 2, 2, false),
    real(IpcNccl, 3, 2, false),
    real(Peer, 2, 1, false),
];

impl Setting {
    pub fn captures(self) -> bool {
        matches!(self.route, Peer | Nccl)
    }

    pub fn config(self, config: Config) -> Config {
        let config = config.device_route(self.route).ranks_per_gpu(self.per_gpu);
        if self.is_real {
            return config;
        }
        if matches!(self.route, Nccl | IpcNccl) {
            return with_gpus(config, self.ranks, self.per_gpu).0;
        }
        config.open_device(Sim::sharing(self.ranks as u64).device())
    }

    pub fn job(self) -> Job {
        if self.is_real { gpu_job(self.ranks, "auto") } else { Job::new(self.ranks) }
    }

    pub fn join(self, config: Config) -> Communicator {
        allcomm::init_with(self.config(config)).unwrap()
    }

    /// Only the process that runs the test does this.
    pub fn on_threads(
        self,
        config: Config,
        body: impl Fn(Communicator) + Sync,
    ) -> Option<Result<()>> {
        let run = |world| {
            body(world);
            Ok(())
        };
        (!in_rank())
            .then(|| allcomm::run_threads_with(self.ranks, self.config(config), run).map(drop))
    }

    /// A hang becomes a failure after half a minute.
    pub fn run(self, config: Config, body: impl Fn(Communicator) + Sync) {
        let config = config.timeout(Duration::from_secs(30));
        if !in_rank() {
            eprintln!("{self:?}");
        }
        match self.are_threads {
            true => drop(self.on_threads(config, body).transpose().unwrap()),
            false => self.job().test(|| body(self.join(config))),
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
        let wait = [Flag::Wait(self.0.on_device(0), 1)];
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

/// Each rank owns `len` cells, and needs those of the next.
pub fn ring(world: &Communicator, len: usize) -> Halo<u64> {
    let next = (world.rank() + 1) % world.size() * len;
    Halo::indexed(world, len, &Vec::from_iter(next..next + len)).unwrap()
}
