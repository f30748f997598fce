//! Our state for each of the program's communicators. It is made at the first collective, and hangs on the
//! communicator as an attribute, so that MPI frees it with that.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use allcomm_engine::raw::interpose::Interposer;
use allcomm_types::Result;
use mpi::ffi::{self, MPI_Comm};

use crate::handles;
use crate::libraries::GpuRuntimes;
use crate::tally::Why;

/// The most communicators that are taken over at once. Each costs shared memory, and a program must not
/// run out because of us.
const MOST: usize = 64;

static TAKEN: AtomicUsize = AtomicUsize::new(0);

/// Counts the states that have been freed, since MPI then reuses their handles.
static FREED: AtomicU64 = AtomicU64::new(0);

/// Those states, until the next collective drops them. MPICH may delete an attribute from inside its progress
/// engine, where no call into MPI can be made.
static ORPHANS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

thread_local! {
    /// The last lookup: asking MPI would be half the cost of passing a call through.
    static LAST: Cell<Option<(MPI_Comm, u64, *const State)>> = const { Cell::new(None) };
}

pub struct State {
    /// This rank, and the number of ranks.
    pub place: (usize, usize),
    pub interposer: Result<Interposer, Why>,
}

pub struct Communicators {
    key: c_int,
}

impl Communicators {
    pub fn new() -> Self {
        Self { key: handles::create_key(on_free).expect("MPI has a key to spare") }
    }

    /// Collective over `comm` the first time.
    ///
    /// # Safety
    /// `comm` is live, and stays so while the result is used.
    #[inline]
    pub unsafe fn state<'a>(&self, comm: MPI_Comm) -> Result<&'a State> {
        let freed = FREED.load(Relaxed);
        // SAFETY: the caller's promise, and an attribute is a state until its communicator is freed.
        unsafe {
            let state = match LAST.get() {
                Some((last, then, state)) if (last, then) == (comm, freed) => state,
                _ => self.look_up(comm).inspect(|&state| LAST.set(Some((comm, freed, state))))?,
            };
            Ok(&*state)
        }
    }

    unsafe fn look_up(&self, comm: MPI_Comm) -> Result<*const State> {
        drop_orphans();
        let (mut state, mut found) = (ptr::null_mut::<State>(), 0);
        // SAFETY: the caller's promise, and every output can be written.
        unsafe {
            ffi::PMPI_Comm_get_attr(comm, self.key, (&raw mut state).cast(), &mut found);
            if found == 0 {
                state = Box::into_raw(Box::new(State::new(comm)?));
                ffi::PMPI_Comm_set_attr(comm, self.key, state.cast());
            }
        }
        Ok(state)
    }
}

impl State {
    /// Every rank of `comm` comes to the same decision.
    #[cold]
    unsafe fn new(comm: MPI_Comm) -> Result<Self> {
        let [mut rank, mut size, mut is_inter] = [0; 3];
        // SAFETY: the caller's promise, and every output can be written.
        let interposer = unsafe {
            ffi::PMPI_Comm_rank(comm, &mut rank);
            ffi::PMPI_Comm_size(comm, &mut size);
            ffi::PMPI_Comm_test_inter(comm, &mut is_inter);
            match () {
                () if is_inter != 0 => Err(Why::Intercommunicator),
                () if size <= 1 => Err(Why::OneRank),
                // Those may not have this library.
                () if has_strangers(comm) => Err(Why::Spawned),
                () => match Interposer::new(comm.0 as usize, TAKEN.load(Relaxed) < MOST)? {
                    None => Err(Why::TooMany),
                    Some(it) if it.adds_only_checks(|| GpuRuntimes::loaded().cuda.is_some())? => {
                        Err(Why::NoSharedNode)
                    }
                    Some(it) => Ok(it),
                },
            }
        };
        TAKEN.fetch_add(interposer.is_ok().into(), Relaxed);
        Ok(Self { place: (rank as usize, size as usize), interposer })
    }
}

/// Whether `comm` has ranks from outside `MPI_COMM_WORLD`.
unsafe fn has_strangers(comm: MPI_Comm) -> bool {
    // SAFETY: the caller's communicator is live, every output can be written, and each group is freed once.
    unsafe {
        if comm == ffi::RSMPI_COMM_WORLD {
            return false;
        }
        let ([mut ours, mut world, mut rest], mut strangers) = ([ffi::RSMPI_GROUP_EMPTY; 3], 0);
        ffi::PMPI_Comm_group(comm, &mut ours);
        ffi::PMPI_Comm_group(ffi::RSMPI_COMM_WORLD, &mut world);
        ffi::PMPI_Group_difference(ours, world, &mut rest);
        ffi::PMPI_Group_size(rest, &mut strangers);
        for mut group in [ours, world, rest] {
            ffi::PMPI_Group_free(&mut group);
        }
        strangers > 0
    }
}

unsafe extern "C" fn on_free(_: MPI_Comm, _: c_int, state: *mut c_void, _: *mut c_void) -> c_int {
    ORPHANS.lock().unwrap_or_else(PoisonError::into_inner).push(state as usize);
    FREED.fetch_add(1, Relaxed);
    0
}

fn drop_orphans() {
    let orphans = std::mem::take(&mut *ORPHANS.lock().unwrap_or_else(PoisonError::into_inner));
    for state in orphans {
        // SAFETY: the attribute was a boxed state, and MPI deletes it once.
        let state = unsafe { Box::from_raw(state as *mut State) };
        TAKEN.fetch_sub(state.interposer.is_ok().into(), Relaxed);
    }
}
