//! The channel of processes that have MPI. MPI's return codes are not read, because an error on
//! `MPI_COMM_WORLD` ends the job.

use std::ffi::c_int;

use allcomm::ThreadLevel;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Root, Source};
use mpi::{Threading, environment, ffi};

use super::channel::{Channel, Kind, MpiLibrary};

/// `MPI_COMM_WORLD`, which is handed out only while MPI is running.
struct World;

/// Returns the channel, if `allcomm::init` has started MPI. MPI then runs until the process exits.
pub fn channel() -> Option<&'static dyn Channel> {
    let mut is_running = 0;
    // SAFETY: MPI allows this call at any time, and can write the flag.
    unsafe { ffi::MPI_Initialized(&mut is_running) };
    if is_running == 0 { None } else { Some(&World) }
}

fn world() -> SimpleCommunicator {
    SimpleCommunicator::world()
}

fn all_gather_in(comm: &SimpleCommunicator, bytes: &[u8]) -> Vec<u8> {
    let mut all = vec![0; comm.size() as usize * bytes.len()];
    comm.all_gather_into(bytes, &mut all[..]);
    all
}

impl Channel for World {
    fn kind(&self) -> Kind {
        Kind::Processes
    }

    fn mpi(&self) -> Option<MpiLibrary> {
        // The details of the build follow the name and the version.
        let text = environment::library_version().unwrap_or_default();
        let first = text.split([',', '\n', '\0']).next().unwrap_or_default();
        let name = Vec::from_iter(first.split_whitespace()).join(" ");
        let thread_level = match environment::threading_support() {
            Threading::Single => ThreadLevel::Single,
            Threading::Funneled => ThreadLevel::Funneled,
            Threading::Serialized => ThreadLevel::Serialized,
            Threading::Multiple => ThreadLevel::Multiple,
        };
        Some(MpiLibrary { name, thread_level })
    }

    fn rank(&self) -> usize {
        world().rank() as usize
    }

    fn ranks(&self) -> usize {
        world().size() as usize
    }

    fn all_gather(&self, bytes: &[u8]) -> Vec<u8> {
        all_gather_in(&world(), bytes)
    }

    fn all_gather_in_node(&self, bytes: &[u8]) -> Vec<u8> {
        all_gather_in(&world().split_shared(0), bytes)
    }

    fn broadcast(&self, bytes: &mut [u8], root: usize) {
        world().process_at_rank(root as c_int).broadcast_into(bytes);
    }

    fn barrier(&self) {
        world().barrier();
    }

    fn maximize(&self, values: &mut [f64]) {
        let mine = values.to_vec();
        world().all_reduce_into(&mine[..], values, SystemOperation::max());
    }

    fn send_signal(&self, to: usize) {
        world().process_at_rank(to as c_int).send(&0u8);
    }

    fn probe_signal(&self) -> Option<usize> {
        let status = world().any_process().immediate_probe()?;
        Some(status.source_rank() as usize)
    }

    fn receive_signal(&self) {
        world().any_process().receive::<u8>();
    }

    fn abort(&self) -> ! {
        world().abort(1)
    }
}
