//! What the process has once, from the start of MPI to its end.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use allcomm_engine::interpose;
use allcomm_types::Result;
use allcomm_types::process::Origin;
use mpi::ffi::{self, MPI_Comm};

use crate::communicators::Communicators;
use crate::handles::{self, Types};
use crate::libraries::{self, GpuRuntimes};
use crate::requests;
use crate::tally::Tally;

pub struct Layer {
    pub types: Types,
    pub communicators: Communicators,
    pub takes_over: bool,
    /// The MPI takes CUDA's pointers.
    pub is_cuda_aware: bool,
    pub origin: Origin,
    /// Only where it will be printed.
    pub tally: Option<Tally>,
}

static LAYER: OnceLock<Layer> = OnceLock::new();
static ENDED: AtomicBool = AtomicBool::new(false);

/// `None` unless MPI is running.
#[inline]
pub fn get() -> Option<&'static Layer> {
    match LAYER.get() {
        None => start(),
        layer => layer.filter(|_| !ENDED.load(Ordering::Relaxed)),
    }
}

/// Whether MPI is running, and can't be handed CUDA's pointers.
pub fn stages() -> bool {
    std::panic::catch_unwind(get).ok().flatten().is_some_and(|layer| !layer.is_cuda_aware)
}

/// Every rank is here, which no later call promises. So this is where we make our one communicator.
pub fn after_init() {
    if let Some(layer) = get() {
        join_world(layer).unwrap_or_else(|error| give_up(&error.to_string()));
    }
    GpuRuntimes::note_start();
}

fn join_world(layer: &Layer) -> Result<()> {
    interpose::compare_switches(layer.takes_over)?;
    if !layer.takes_over {
        return Ok(());
    }
    interpose::survey_world()?;
    layer.communicators.know_node(interpose::ranks_of_node().expect("the world is surveyed"));
    // SAFETY: MPI is running, all ranks are in `MPI_Init`, and the constant is never written.
    unsafe { layer.communicators.set_up_early(ffi::RSMPI_COMM_WORLD) }
}

/// `MPI_Finalize` begins by deleting the attributes of `MPI_COMM_SELF`, the newest first. Starting right
/// after `MPI_Init` therefore puts our end after any of the program's callbacks, which may still communicate.
#[cold]
fn start() -> Option<&'static Layer> {
    let mut started = 0;
    let mut finalized = 0;
    let mut rank = 0;
    // SAFETY: these two calls are allowed at any time.
    unsafe { (ffi::PMPI_Initialized(&mut started), ffi::PMPI_Finalized(&mut finalized)) };
    let make = || {
        let key = handles::create_key(on_finalize).expect("MPI has a key to spare");
        // SAFETY: MPI is running, and `rank` can be written.
        unsafe {
            ffi::PMPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut());
            ffi::PMPI_Comm_rank(ffi::RSMPI_COMM_WORLD, &mut rank);
        }
        let interpose::Switches { takes_over, stats, cuda_aware } =
            interpose::attach().unwrap_or_else(|error| give_up(&error.to_string()));
        let tally = (stats && rank == 0).then(Tally::default);
        let is_cuda_aware = cuda_aware.unwrap_or_else(libraries::is_mpi_cuda_aware);
        let communicators = Communicators::new(is_cuda_aware);
        Layer {
            types: Types::new(),
            communicators,
            takes_over,
            is_cuda_aware,
            origin: Origin::here(),
            tally,
        }
    };
    (started != 0 && finalized == 0).then(|| LAYER.get_or_init(make))
}

unsafe extern "C" fn on_finalize(_: MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    // SAFETY: the program is in a call to MPI.
    unsafe { requests::reap() };
    ENDED.store(true, Ordering::Relaxed);
    if let Some(Layer { tally: Some(tally), origin, .. }) = LAYER.get()
        && !origin.is_inherited()
    {
        interpose::report(&tally.report());
    }
    0
}

/// Ends a program of the other MPI's, whose handles mean nothing to this build.
pub fn expect_own_mpi() {
    if let Some(library) = libraries::other_mpi() {
        give_up(&format!(
            "the program uses {}, but liballcomm_preload.so was built for another MPI; build it with \
             MPICC set to the program's",
            library.to_string_lossy()
        ));
    }
}

/// At the start, where no call can return an error. The launcher then ends the other ranks.
fn give_up(why: &str) -> ! {
    interpose::report(why);
    // SAFETY: it runs none of the process's code.
    unsafe { libc::_exit(1) }
}
