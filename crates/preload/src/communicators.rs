//! Our state for each of the program's communicators. It hangs on the communicator as an attribute, so that MPI frees it with that. Its
//! interposer is then kept for a later communicator of the same ranks.
//!
//! Making the state waits for all ranks. Inside a node, where a sender may run ahead from its first call, it is therefore made together
//! with the communicator. Otherwise it is made at the first collective.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use allcomm_engine::interpose::{Interposer, Part, Wishes};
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

/// The most that are set up and have had no collective yet, so that those which never have one leave room for the others.
const MOST_UNUSED: usize = 16;

static TAKEN: AtomicUsize = AtomicUsize::new(0);
static UNUSED: AtomicUsize = AtomicUsize::new(0);

/// Goes up whenever a state is freed, since MPI then reuses its handle.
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
    /// It counts in [`UNUSED`].
    is_unused: Cell<bool>,
}

impl State {
    fn stop_counting_as_unused(&self) {
        if self.is_unused.replace(false) {
            UNUSED.fetch_sub(1, Relaxed);
        }
    }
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

    /// Whether all its ranks are among these of `MPI_COMM_WORLD`, which are in order.
    fn is_among(&self, world_ranks: &[c_int]) -> bool {
        let mut size = 0;
        // SAFETY: the group is live, and the output can be written.
        unsafe { ffi::PMPI_Group_size(self.0, &mut size) };
        if size as usize > world_ranks.len() {
            return false;
        }
        let ranks = Vec::from_iter(0..size);
        let mut in_world = ranks.clone();
        // SAFETY: the groups are live, both lists have `size` ranks, and the constant is never written.
        unsafe {
            let world = Self::of(ffi::RSMPI_COMM_WORLD);
            ffi::PMPI_Group_translate_ranks(
                self.0,
                size,
                ranks.as_ptr(),
                world.0,
                in_world.as_mut_ptr(),
            );
        }
        in_world.iter().all(|rank| world_ranks.binary_search(rank).is_ok())
    }

    /// Whether it has ranks from outside `MPI_COMM_WORLD`.
    fn has_strangers(&self) -> bool {
        // SAFETY: the groups are live, every output can be written, and the constants are never written.
        unsafe {
            let world = Self::of(ffi::RSMPI_COMM_WORLD);
            let mut rest = Self(ffi::RSMPI_GROUP_EMPTY);
            let mut strangers = 0;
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
    /// The world's ranks on this node.
    node: OnceLock<Vec<c_int>>,
}

impl Communicators {
    pub fn new(is_cuda_aware: bool) -> Self {
        let key = handles::create_key(on_free).expect("MPI has a key to spare");
        Self { key, is_cuda_aware, spares: Mutex::default(), node: OnceLock::new() }
    }

    /// From now on, communicators of these `ranks` of the world, which are in order, are [set up early](Self::set_up_early).
    pub fn know_node(&self, ranks: Vec<c_int>) {
        self.node.get_or_init(|| ranks);
    }

    /// Collective over `comm`, which has just been made: sets it up if it is inside this node, and all its ranks have room.
    ///
    /// # Safety
    /// `comm` is live.
    pub unsafe fn set_up_early(&self, comm: MPI_Comm) -> Result<()> {
        // It is not yet known for the communicators that our own survey of the world makes.
        let Some(node) = self.node.get() else { return Ok(()) };
        self.retire_orphans();
        let mut is_inter = 0;
        // SAFETY: the communicator is live, and the output can be written.
        unsafe {
            ffi::PMPI_Comm_test_inter(comm, &mut is_inter);
            if is_inter != 0 || self.attribute(comm).is_some() || !Group::of(comm).is_among(node) {
                return Ok(());
            }
            let has_room = TAKEN.load(Relaxed) < MOST && UNUSED.load(Relaxed) < MOST_UNUSED;
            let state = self.new_state(comm, has_room)?;
            // Whatever keeps it from being taken over may have changed by its first collective.
            if state.interposer.is_ok() {
                state.is_unused.set(true);
                UNUSED.fetch_add(1, Relaxed);
                self.attach(comm, state);
            }
        }
        Ok(())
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
        // SAFETY: the communicator is live, and its attribute is a state until it is freed.
        unsafe {
            if let Some(state) = self.attribute(comm) {
                (*state).stop_counting_as_unused();
                return Ok(state);
            }
            let of_comm = |all: &Vec<(_, usize)>| Some(all.iter().find(|it| it.0 == comm)?.1);
            if let Ok(Some(state)) = DYING.try_with(|it| it.borrow().as_ref().and_then(of_comm)) {
                return Ok(state as _);
            }
            let state = self.new_state(comm, TAKEN.load(Relaxed) < MOST)?;
            Ok(self.attach(comm, state))
        }
    }

    /// # Safety
    /// `comm` is live.
    unsafe fn attribute(&self, comm: MPI_Comm) -> Option<*const State> {
        let mut state = ptr::null::<State>();
        let mut found = 0;
        // SAFETY: the communicator is live, and both outputs can be written.
        unsafe { ffi::PMPI_Comm_get_attr(comm, self.key, (&raw mut state).cast(), &mut found) };
        (found != 0).then_some(state)
    }

    /// # Safety
    /// `comm` is live.
    unsafe fn attach(&self, comm: MPI_Comm, state: State) -> *const State {
        let state = Box::into_raw(Box::new(state));
        // SAFETY: the communicator is live, and the key's callback expects a boxed state.
        unsafe { ffi::PMPI_Comm_set_attr(comm, self.key, state.cast()) };
        state
    }

    /// Every rank of `comm` comes to the same decision.
    #[cold]
    unsafe fn new_state(&self, comm: MPI_Comm, has_room: bool) -> Result<State> {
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
                () => match Interposer::new(comm.0 as usize, has_room, self.wishes(), spare)? {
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
            is_unused: Cell::new(false),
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
            let state = unsafe { Box::from_raw(state as *mut State) };
            state.stop_counting_as_unused();
            let State { interposer, group, .. } = *state;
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
    // MPI may give the handle to another thread before `free` has orphaned the state, so no thread's last lookup may outlive this call.
    FREED.fetch_add(1, Relaxed);
    let keep = |all: &mut Vec<_>| all.push((comm, state as usize));
    if DYING.try_with(|dying| dying.borrow_mut().as_mut().map(keep)).ok().flatten().is_none() {
        orphan(state as usize);
    }
    0
}
