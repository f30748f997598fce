//! Where a fault is staged: a route and a placement of ranks, and calls as data to make there.

use std::time::Duration;

use allcomm::{
    Buffer, BufferMut, Communicator, Config, DeviceArray, Element, HostArray, Layout, Op, Order,
    Result, Route, Stream,
};
use allcomm_launch::{Job, Starter};
use allcomm_sim::Sim;

use crate::common::gpu_job;
use crate::common::gpus::Gpu;

#[derive(Clone, Copy, Debug)]
pub struct Stage {
    pub route: Route,
    /// The host of each rank, or nothing for one node.
    pub hosts: &'static [usize],
    pub gpu: Gpu,
    pub starter: Starter,
}

const fn stage(route: Route, hosts: &'static [usize], gpu: Gpu) -> Stage {
    Stage { route, hosts, gpu, starter: Starter::Mpirun }
}

const fn under_our_launcher(route: Route, hosts: &'static [usize]) -> Stage {
    Stage { route, hosts, gpu: Gpu::Simulated, starter: Starter::AllcommRun }
}

pub const ONE_NODE: &[Stage] = &[
    stage(Route::Shm, &[], Gpu::Simulated),
    stage(Route::Mpi, &[], Gpu::Simulated),
    stage(Route::Staged, &[], Gpu::Simulated),
    stage(Route::Ipc, &[], Gpu::Simulated),
];

/// These placements are uneven and interleaved. Rank 1 is the leader of its node, and rank 2 is not.
pub const HOSTS: &[Stage] = &[
    stage(Route::ShmMpi, &[0, 1, 0, 1, 0], Gpu::Simulated),
    stage(Route::Mpi, &[0, 1, 0, 2], Gpu::Simulated),
];

/// One node with no MPI.
pub const SOCKETS: &[Stage] = &[
    under_our_launcher(Route::Shm, &[]),
    under_our_launcher(Route::Staged, &[]),
    under_our_launcher(Route::Ipc, &[]),
];

/// Two hosts and four, with no MPI.
pub const UCX: &[Stage] = &[
    under_our_launcher(Route::ShmMpi, &[0, 0, 1, 1]),
    under_our_launcher(Route::Mpi, &[0, 1, 2, 3]),
    under_our_launcher(Route::ShmMpi, &[0, 1, 0, 1, 0]),
];

pub const GPUS: &[Stage] = &[
    stage(Route::Staged, &[], Gpu::Real),
    stage(Route::Ipc, &[], Gpu::Real),
    stage(Route::Nccl, &[], Gpu::Real),
];

impl Stage {
    pub fn ranks(self) -> usize {
        if self.gpu == Gpu::Real { 2 } else { self.hosts.len().max(3) }
    }

    pub fn job(self) -> Job {
        let job = match self.gpu {
            Gpu::Real => gpu_job(self.ranks(), &self.route.to_string()),
            Gpu::Simulated => Job::new(self.ranks()).env("CUDA_VISIBLE_DEVICES", ""),
        };
        let job = job.started_by(self.starter);
        let job = if self.hosts.is_empty() { job } else { job.hosts(self.hosts) };
        let host_route = if self.route == Route::Mpi { "mpi" } else { "auto" };
        // Printing a backtrace would take much of the time that a panic has.
        let job = job.env("RUST_BACKTRACE", "0");
        job.env("ALLCOMM_HOST_ROUTE", host_route).deadline(Duration::from_secs(40))
    }

    /// Makes a communicator, which has yet to set up a simulated GPU's route.
    pub fn join(self, config: Config) -> Result<Rank> {
        let world = allcomm::init_with(match self.gpu {
            Gpu::Simulated if self.route == Route::Ipc => {
                config.open_device(Sim::sharing(0).device())
            }
            Gpu::Simulated => config.open_device(Sim::new(0).device()),
            Gpu::Real => config,
        })?;
        Ok(Rank { stream: world.device()?.new_stream()?, world, stage: self })
    }

    /// An all-reduce on this route.
    pub fn call(self, len: usize) -> Call {
        Call {
            collective: Collective::AllReduce(Op::Sum),
            len,
            signed: false,
            order: Order::C,
            on_device: matches!(self.route, Route::Staged | Route::Ipc | Route::Nccl),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Collective {
    AllReduce(Op),
    AllGather,
    ReduceScatter,
    Broadcast(usize),
    Barrier,
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub collective: Collective,
    /// The length is even, because arrays have two columns, so that their order matters.
    pub len: usize,
    /// Whether the elements are `i32` or `u32`, which no comparison of sizes tells apart.
    pub signed: bool,
    pub order: Order,
    pub on_device: bool,
}

/// The first length travels with the header, the second is too long for MPI to send before its
/// receive, and the third takes many chunks.
pub const LENGTHS: [usize; 3] = [4, 1200, 300_000];

/// What a call returned, and left in its destination.
pub struct Effect {
    pub result: Result<()>,
    /// The value of every element, if they all have the same.
    pub value: Option<u8>,
}

/// The value of every element of a source, and of a destination before the call.
const SOURCE: u8 = 1;
pub const UNTOUCHED: u8 = 77;

/// One rank of a job on some stage.
pub struct Rank {
    pub world: Communicator,
    pub stream: Stream,
    pub stage: Stage,
}

impl Rank {
    pub fn make(&self, call: Call) -> Effect {
        if call.signed { self.make_of::<i32>(call) } else { self.make_of::<u32>(call) }
    }

    /// Asserts that the communicator gives right answers, on the stage's route.
    #[track_caller]
    pub fn works(&self) {
        for len in LENGTHS {
            let Effect { result, value } = self.make(self.stage.call(len));
            result.unwrap();
            assert_eq!(value, Some(SOURCE * self.world.size() as u8));
            assert_eq!(self.world.stats().last_route(), Some(self.stage.route));
        }
    }

    fn make_of<T: Element + From<u8> + TryInto<u8> + PartialEq>(&self, call: Call) -> Effect {
        let size = self.world.size();
        let filled = |blocks: usize, value: u8| {
            let layout = Layout::new([blocks * call.len / 2, 2], call.order);
            let mut array = HostArray::<T>::zeros(layout).unwrap();
            array.fill(value.into());
            array
        };
        let src_blocks =
            if matches!(call.collective, Collective::ReduceScatter) { size } else { 1 };
        let dst_blocks = if matches!(call.collective, Collective::AllGather) { size } else { 1 };
        let src = filled(src_blocks, SOURCE);
        let mut dst = filled(dst_blocks, UNTOUCHED);
        if !call.on_device {
            let result = self.run(call.collective, &src, &mut dst);
            return Effect { result, value: common_value(&dst) };
        }
        let src = self.upload(&src);
        let mut dst = self.upload(&dst);
        let result = self.run(call.collective, &src, &mut dst);
        Effect { result, value: common_value(&dst.to_vec().unwrap()) }
    }

    fn upload<T: Element>(&self, host: &HostArray<T>) -> DeviceArray<T> {
        let mut array = DeviceArray::zeros(&self.stream, host.layout().clone()).unwrap();
        array.copy_from_slice(host).unwrap();
        array
    }

    fn run<T: Element>(
        &self,
        collective: Collective,
        src: &impl Buffer<T>,
        dst: &mut impl BufferMut<T>,
    ) -> Result<()> {
        match collective {
            Collective::AllReduce(op) => self.world.all_reduce(src, dst, op),
            Collective::AllGather => self.world.all_gather(src, dst),
            Collective::ReduceScatter => self.world.reduce_scatter(src, dst, Op::Sum),
            Collective::Broadcast(root) => self.world.broadcast(dst, root),
            Collective::Barrier => self.world.barrier(),
        }
    }
}

/// The value of all these `elements`, if they are equal. An empty array counts as untouched.
fn common_value<T: Copy + TryInto<u8> + PartialEq>(elements: &[T]) -> Option<u8> {
    let Some(&first) = elements.first() else { return Some(UNTOUCHED) };
    if elements.iter().any(|&element| element != first) {
        return None;
    }
    first.try_into().ok()
}
