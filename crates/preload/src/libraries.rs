//! What the libraries that the program has loaded say about it.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::{ptr, slice};

use allcomm_engine::interpose::gpu_holding;

/// The beginnings of the file names of AMD's and Intel's GPU runtimes.
const OTHER_GPU_RUNTIMES: [&[u8]; 3] = [b"libamdhip64", b"libhsa-runtime64", b"libze_loader"];

/// Shows `wanted` each loaded library until it returns true, and says whether it did. The loader is locked
/// meanwhile.
#[inline]
fn any<F: FnMut(&libc::dl_phdr_info) -> bool>(mut wanted: F) -> bool {
    unsafe extern "C" fn show<F: FnMut(&libc::dl_phdr_info) -> bool>(
        library: *mut libc::dl_phdr_info,
        _: usize,
        wanted: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a description, and the pointer to the closure that it was given.
        unsafe { (*wanted.cast::<F>())(&*library).into() }
    }
    // SAFETY: `show` gets the type of closure that it expects, and the loader keeps neither.
    unsafe { libc::dl_iterate_phdr(Some(show::<F>), (&raw mut wanted).cast()) != 0 }
}

/// The paths of the loaded libraries.
#[cold]
fn paths() -> Vec<CString> {
    let mut paths = Vec::new();
    any(|library| {
        // SAFETY: the loader gives each a C string, which is empty for the program itself.
        let path = unsafe { CStr::from_ptr(library.dlpi_name) };
        paths.extend((!path.is_empty()).then(|| path.to_owned()));
        false
    });
    paths
}

/// The last of the program's own segments, which holds its variables.
pub fn data_of_program() -> Range<usize> {
    let mut data = 0..0;
    any(|program| {
        // SAFETY: the loader gives that many headers.
        let headers =
            unsafe { slice::from_raw_parts(program.dlpi_phdr, program.dlpi_phnum.into()) };
        if let Some(last) = headers.iter().rfind(|header| header.p_type == libc::PT_LOAD) {
            let start = (program.dlpi_addr + last.p_vaddr) as usize;
            data = start..start + last.p_memsz as usize;
        }
        true
    });
    data
}

/// The address of `name` in the library at `path` or in those that it links to. Python's modules keep theirs out of the global scope.
fn symbol_in(path: &CStr, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the names are C strings, nothing new is loaded, and the handle is closed once after its use.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return None;
        }
        let address = libc::dlsym(library, name.as_ptr());
        libc::dlclose(library);
        (!address.is_null()).then_some(address)
    }
}

/// The address of `name` in the last library that has it. This one comes before MPI's.
#[cold]
fn symbol(name: &CStr) -> Option<*mut c_void> {
    paths().iter().rev().find_map(|path| symbol_in(path, name))
}

/// One of MPI's functions that is found at its first call: a Fortran one, which this library doesn't link to, or one that the loaded
/// release of MPI may lack.
pub struct Function {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Function {
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    #[inline]
    pub fn find(&self) -> Option<*mut c_void> {
        if self.address.load(Relaxed).is_null() {
            self.address.store(symbol(self.name)?, Relaxed);
        }
        Some(self.address.load(Relaxed))
    }
}

/// Gives the CUDA GPU whose memory an address is in.
type GpuOf = fn(*const u8) -> Option<usize>;

/// The GPU runtimes that a pointer may come from.
#[derive(Clone, Copy)]
pub struct GpuRuntimes {
    cuda: Option<GpuOf>,
    pub has_other: bool,
}

/// The link from the last library at the start to the next, and the runtimes until there is one.
static AT_START: OnceLock<(&AtomicPtr<c_void>, GpuRuntimes)> = OnceLock::new();

impl GpuRuntimes {
    const NONE: Self = Self { cuda: None, has_other: false };

    /// Whether it is known at a glance that there are none.
    #[inline]
    pub fn are_surely_none() -> bool {
        AT_START.get().is_some_and(|(next, runtimes)| {
            runtimes.cuda.is_none() && !runtimes.has_other && next.load(Acquire).is_null()
        })
    }

    /// CUDA's, which is kept loaded once it has been found.
    #[inline]
    pub fn cuda() -> Option<GpuOf> {
        static FOUND: OnceLock<GpuOf> = OnceLock::new();
        FOUND.get().copied().or_else(|| Self::loaded().cuda.map(|cuda| *FOUND.get_or_init(|| cuda)))
    }

    /// A runtime can be loaded at any time, so each call looks whether anything has been.
    #[inline]
    pub fn loaded() -> Self {
        match AT_START.get() {
            Some(&(next, runtimes)) if next.load(Acquire).is_null() => runtimes,
            _ => Self::ask_loader(),
        }
    }

    /// Notes the last library that is loaded once MPI has started, and keeps it loaded. The loader links a later one behind it, and
    /// reading that link takes 1 ns where asking takes 20.
    pub fn note_start() {
        let Some(last) = paths().pop() else { return };
        // SAFETY: nothing new is loaded. glibc's handle is a `link_map`, whose fourth word is the next one's address.
        let next = unsafe {
            let library = libc::dlopen(last.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            (!library.is_null()).then(|| AtomicPtr::from_ptr(library.cast::<*mut c_void>().add(3)))
        };
        next.map(|next| AT_START.set((next, Self::find())));
    }

    fn ask_loader() -> Self {
        thread_local! {
            /// The number of libraries ever loaded, and the answer at that number.
            static LAST: Cell<(u64, GpuRuntimes)> = const { Cell::new((0, GpuRuntimes::NONE)) };
        }
        let mut loads = 0;
        any(|first| {
            loads = first.dlpi_adds;
            true
        });
        LAST.with(|last| {
            if last.get().0 != loads {
                last.set((loads, Self::find()));
            }
            last.get().1
        })
    }

    #[cold]
    fn find() -> Self {
        let is_other = |path: &CString| {
            let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            OTHER_GPU_RUNTIMES.iter().any(|runtime| name.starts_with(runtime))
        };
        Self { cuda: gpu_holding(), has_other: paths().iter().any(is_other) }
    }
}

/// A library that is, or links to, an MPI with another ABI than this build's.
///
/// Open MPI and its derivatives export their world as a symbol, and MPICH's family doesn't. Each library is
/// asked by itself, since our own MPI is loaded too.
pub fn other_mpi() -> Option<CString> {
    paths().into_iter().find(|path| {
        let has = |name| symbol_in(path, name).is_some();
        has(c"PMPI_Init") && has(c"ompi_mpi_comm_world") != cfg!(open_mpi)
    })
}

/// Whether the MPI says that it takes CUDA's pointers. Cray's and MVAPICH do once their variables ask for it.
pub fn is_mpi_cuda_aware() -> bool {
    let find = |name: &CStr| {
        // SAFETY: the name is a C string. This library links to MPI, which is therefore in the global scope.
        let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
        (!address.is_null()).then_some(address)
    };
    // SAFETY: Open MPI and MPICH both give the function this type.
    let ask = |query| unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> c_int>(query)() } != 0;
    // Open MPI 4's query tells only how it was built. This variable holds the MCA parameter of its name, which conda-forge turns off.
    // SAFETY: it is a C `bool`, which is not written once MPI has started.
    let is_switched_off =
        find(c"opal_cuda_support").is_some_and(|it| unsafe { *it.cast::<u8>() } == 0);
    let is_on =
        |name| !cfg!(open_mpi) && std::env::var(name).is_ok_and(|value| value.trim() == "1");
    (find(c"MPIX_Query_cuda_support").is_some_and(ask) && !is_switched_off)
        || is_on("MPICH_GPU_SUPPORT_ENABLED")
        || is_on("MV2_USE_CUDA")
}
