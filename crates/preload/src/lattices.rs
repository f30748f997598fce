//! The [`Lattice`] of each block of an `MPI_Alltoallw`, from types that are decoded once.
//!
//! MPI gives the handle of a freed type to a later one. So each derived type that has been decoded gets an attribute, whose
//! deletion makes all communicators forget what they know.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use allcomm_engine::interpose::Lattice;
use mpi::ffi::{self, MPI_Datatype};
use rustc_hash::FxHashMap;

use crate::call::{Buffer, List};
use crate::datatypes::{Measure, TypeEnvelope};
use crate::decode::{Element, Runs, decode};
use crate::errors::SUCCESS;
use crate::handles;

/// This goes up whenever a type with our attribute is freed.
static GENERATION: AtomicU64 = AtomicU64::new(0);

static KEY: LazyLock<c_int> =
    LazyLock::new(|| handles::create_type_key(on_free).expect("MPI has a key to spare"));

/// The runs of a type, if they are a lattice.
#[derive(Clone, Copy)]
struct Regular(Option<Lattice>);

impl Default for Regular {
    fn default() -> Self {
        Self(Some(Lattice::EMPTY))
    }
}

impl Runs for Regular {
    fn push_run(&mut self, at: usize, bytes: usize) {
        self.0 = self.0.and_then(|so_far| so_far.followed_by(Lattice::run(at, bytes)));
    }

    fn repeat(&mut self, item: &Self, at: isize, count: isize, stride: isize) {
        let copies = item.0.and_then(|item| item.repeated(at, count as usize, stride));
        self.0 = self.0.zip(copies).and_then(|(so_far, copies)| so_far.followed_by(copies));
    }
}

/// The types that one communicator's calls have had.
#[derive(Default)]
pub struct DecodedTypes {
    by_handle: FxHashMap<usize, Element<Regular>>,
    /// They hold for as long as [`GENERATION`] has this value.
    generation: u64,
}

impl DecodedTypes {
    /// Returns the lattice of the block at `index` of a `buffer`, from the buffer's address on. That is `None` if the block
    /// is irregular, if MPI refuses it, or if the buffer is `MPI_BOTTOM`.
    ///
    /// # Safety
    /// The buffer is a [valid](crate::call::Call) argument with a list of types, and this rank uses that block.
    pub unsafe fn lattice(&mut self, buffer: &Buffer, index: usize) -> Option<Lattice> {
        // SAFETY: the caller's lists have an entry for each block that is used.
        let count = usize::try_from(unsafe { buffer.counts.at(index) }?).ok()?;
        if count == 0 {
            return Some(Lattice::EMPTY);
        }
        // SAFETY: the caller's lists have an entry for each block that is used.
        let offset =
            unsafe { buffer.offsets.at(index) }.filter(|&offset| offset != List::MISSING)?;
        // SAFETY: so has this list, and the function converts types.
        let datatype = unsafe { buffer.datatypes.at(index, ffi::RSMPI_Type_f2c) }?;
        // SAFETY: the caller's types are null or live.
        let Element { map: Regular(element), extent } = unsafe { self.element(datatype) }?;
        let lattice = element?.repeated(offset as isize, count, extent)?;
        (lattice.bytes() == 0 || !buffer.address.is_null()).then_some(lattice)
    }

    /// Returns `None` for a type that MPI refuses.
    ///
    /// # Safety
    /// The handle is null or live.
    #[inline]
    unsafe fn element(&mut self, datatype: MPI_Datatype) -> Option<Element<Regular>> {
        let generation = GENERATION.load(Relaxed);
        if generation != self.generation {
            self.by_handle.clear();
            self.generation = generation;
        }
        let handle = datatype.0 as usize;
        if let Some(&element) = self.by_handle.get(&handle) {
            return Some(element);
        }
        // SAFETY: the caller's handle is null or live, and only a live one can be measured.
        let element = unsafe {
            Measure::of(datatype)?;
            watch(datatype);
            decode(datatype)
        };
        self.by_handle.insert(handle, element);
        Some(element)
    }
}

/// Gives a type our attribute, unless it has that or is never freed.
///
/// # Safety
/// The type is live.
#[cold]
unsafe fn watch(datatype: MPI_Datatype) {
    let mut value = ptr::null_mut::<c_void>();
    let mut found = 0;
    // SAFETY: the caller's type is live, and both outputs can be written.
    unsafe {
        if TypeEnvelope::of(datatype).is_predefined() {
            return;
        }
        ffi::PMPI_Type_get_attr(datatype, *KEY, (&raw mut value).cast(), &mut found);
        if found == 0 {
            ffi::PMPI_Type_set_attr(datatype, *KEY, ptr::null_mut());
        }
    }
}

/// MPI calls this before it can reuse the handle.
extern "C" fn on_free(_: MPI_Datatype, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    GENERATION.fetch_add(1, Relaxed);
    SUCCESS
}
