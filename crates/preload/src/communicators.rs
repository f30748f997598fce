//! Our state for each of the program's communicators. It is made at the first collective, and hangs on the
//! communicator as an attribute, so that MPI frees it with that. Its interposer is then kept for a later communicator of the same ranks.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use allcomm_engine::raw::interpose::{Interposer, Part, Wishes};
use allcomm_types::plan::Span;
use allcomm_types::{Result, lock};
use mpi::ffi::{self, MPI_Comm, MPI_Group};

use crate::handles;
use crate::libraries::GpuRuntimes;
use crate::tally::Why;

/// The most communicators that are taken over at once. Each costs shared memory, and a program must not
/// run out because of us.
const MOST: usize = 64;

/// The most interposers that are kept without a communicator.
const MOST_SPARES: usize = 8;

static TAKEN: AtomicUsize = AtomicUsize::new(0);

/// Counts the states that have been freed, since MPI then reuses their handles.
static FREED: AtomicU64 = AtomicU64::new(0);

/// Those states, until the next lookup takes them apart. MPICH may delete an attribute from inside its progress
/// engine, where no call into MPI can be made.
static ORPHANS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

thread_local! {
    /// The last lookup: asking MPI would be half the cost of passing a call through.
    static LAST: Cell<Option<(MPI_Comm, u64, *const State)>> = const { Cell::new(None) };

    /// While the program frees a communicator: the states whose attributes MPI has deleted. The program's own callbacks may
    /// come after that, and make collectives.
    static DYING: RefCell<Option<Vec<(MPI_Comm, usize)>>> = const { RefCell::new(None) };
}

pub struct State {
    /// This rank, and the number of ranks.
    pub place: (usize, usize),
    pub interposer: Result<Interposer, Why>,
    pub lists: RefCell<Lists>,
    group: Group,
}

/// Room for the description of one call, kept so that none allocates.
#[derive(Default)]
pub struct Lists {
    pub spans: Vec<Span>,
    pub outgoing: Vec<Part>,
    pub incoming: Vec<Part>,
}

/// The ranks of a communicator. Whoever makes or drops it is inside a call to MPI.
struct Group(MPI_Group);

// SAFETY: a handle is only a name.
unsafe impl Send for Group {}

impl Group {
    /// # Safety
    /// `comm` is live.
    unsafe fn of(comm: MPI_Comm) -> Self {
        // SAFETY: the caller's promise, and the output can be written.
        unsafe {
            let mut group = ffi::RSMPI_GROUP_EMPTY;
            ffi::PMPI_Comm_group(comm, &mut group);
            Self(group)
        }
    }

    fn is_identical(&self, other: &Self) -> bool {
        let mut result = 0;
        // SAFETY: both are live, the output can be written, and the constant is never written.
        unsafe {
            ffi::PMPI_Group_compare(self.0, other.0, &mut result) == 0 && result == ffi::RSMPI_IDENT
        }
    }

    /// Whether it has ranks from outside `MPI_COMM_WORLD`.
    fn has_strangers(&self) -> bool {
        // SAFETY: the groups are live, every output can be written, and the constants are never written.
        unsafe {
            let (world, mut rest, mut strangers) =
                (Self::of(ffi::RSMPI_COMM_WORLD), Self(ffi::RSMPI_GROUP_EMPTY), 0);
            ffi::PMPI_Group_difference(self.0, world.0, &mut rest.0);
            ffi::PMPI_Group_size(rest.0, &mut strangers);
            strangers > 0
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        unsafe { ffi::PMPI_Group_free(&mut self.0) };
    }
}

pub struct Communicators {
    key: c_int,
    is_cuda_aware: bool,
    /// The latest first.
    spares: Mutex<VecDeque<(Group, Interposer)>>,
}

impl Communicators {
    pub fn new(is_cuda_aware: bool) -> Self {
        let key = handles::create_key(on_free).expect("MPI has a key to spare");
        Self { key, is_cuda_aware, spares: Mutex::default() }
    }

    /// Collective over `comm` the first time.
    ///
    /// # Safety
    /// `comm` is live, and stays so while the result is used.
    #[inline(always)]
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
        self.retire_orphans();
        let (mut state, mut found) = (ptr::null_mut::<State>(), 0);
        // SAFETY: the caller's promise, and every output can be written.
        unsafe {
            ffi::PMPI_Comm_get_attr(comm, self.key, (&raw mut state).cast(), &mut found);
            if found == 0 {
                let of_comm = |all: &Vec<(_, usize)>| Some(all.iter().find(|it| it.0 == comm)?.1);
                if let Ok(Some(state)) = DYING.try_with(|it| it.borrow().as_ref().and_then(of_comm))
                {
                    return Ok(state as _);
                }
                state = Box::into_raw(Box::new(self.new_state(comm)?));
                ffi::PMPI_Comm_set_attr(comm, self.key, state.cast());
            }
        }
        Ok(state)
    }

    /// Every rank of `comm` comes to the same decision.
    #[cold]
    unsafe fn new_state(&self, comm: MPI_Comm) -> Result<State> {
        let [mut rank, mut size, mut is_inter] = [0; 3];
        // SAFETY: the caller's promise, every output can be written, and a spare has the same group.
        let (interposer, group) = unsafe {
            ffi::PMPI_Comm_rank(comm, &mut rank);
            ffi::PMPI_Comm_size(comm, &mut size);
            ffi::PMPI_Comm_test_inter(comm, &mut is_inter);
            let group = Group::of(comm);
            let spare = (is_inter == 0).then(|| self.take_spare(&group)).flatten();
            let interposer = match () {
                () if is_inter != 0 => Err(Why::Intercommunicator),
                () if size <= 1 => Err(Why::OneRank),
                // Those may not have this library.
                () if spare.is_none() && group.has_strangers() => Err(Why::Spawned),
                () => match Interposer::new(
                    comm.0 as usize,
                    TAKEN.load(Relaxed) < MOST,
                    self.wishes(),
                    spare,
                )? {
                    None => Err(Why::TooMany),
                    Some(it) if it.adds_only_checks(|| GpuRuntimes::cuda().is_some())? => {
                        Err(Why::NoSharedNode)
                    }
                    Some(it) => Ok(it),
                },
            };
            (interposer, group)
        };
        TAKEN.fetch_add(interposer.is_ok().into(), Relaxed);
        Ok(State {
            place: (rank as usize, size as usize),
            interposer,
            lists: RefCell::default(),
            group,
        })
    }

    fn wishes(&self) -> Wishes {
        let has_aware_mpi = self.is_cuda_aware && GpuRuntimes::cuda().is_some();
        Wishes { has_foreign_gpu: GpuRuntimes::loaded().has_other, has_aware_mpi }
    }

    fn take_spare(&self, group: &Group) -> Option<Interposer> {
        let mut spares = lock(&self.spares);
        let index = spares.iter().position(|spare| spare.0.is_identical(group))?;
        spares.remove(index).map(|spare| spare.1)
    }

    fn retire_orphans(&self) {
        let orphans = std::mem::take(&mut *lock(&ORPHANS));
        for state in orphans {
            // SAFETY: the attribute was a boxed state, and MPI deletes it once.
            let State { interposer, group, .. } = *unsafe { Box::from_raw(state as *mut State) };
            let Ok(interposer) = interposer else { continue };
            TAKEN.fetch_sub(1, Relaxed);
            let mut spares = lock(&self.spares);
            spares.truncate(MOST_SPARES - 1);
            spares.push_front((group, interposer));
        }
    }
}

/// `MPI_Comm_free` and its like.
pub fn free(real: impl FnOnce() -> c_int) -> c_int {
    // A destructor may free a communicator after the thread's variables have gone.
    let Ok(outer) = DYING.try_with(|dying| dying.borrow().as_ref().map(Vec::len)) else {
        return real();
    };
    DYING.with_borrow_mut(|dying| _ = dying.get_or_insert_default());
    let code = real();
    DYING.with_borrow_mut(|dying| {
        let own = dying.iter_mut().flat_map(|all| all.drain(outer.unwrap_or(0)..));
        own.for_each(|(_, state)| orphan(state));
        dying.take_if(|_| outer.is_none());
    });
    code
}

fn orphan(state: usize) {
    lock(&ORPHANS).push(state);
    FREED.fetch_add(1, Relaxed);
}

unsafe extern "C" fn on_free(
    comm: MPI_Comm,
    _: c_int,
    state: *mut c_void,
    _: *mut c_void,
) -> c_int {
    let keep = |all: &mut Vec<_>| all.push((comm, state as usize));
    if DYING.try_with(|dying| dying.borrow_mut().as_mut().map(keep)).ok().flatten().is_none() {
        orphan(state as usize);
    }
    0
}
