//! What the libraries that the program has loaded say about it.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_int, c_void};

use allcomm_engine::raw::interpose::gpu_holding;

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

/// The GPU runtimes that a pointer may come from.
#[derive(Clone, Copy)]
pub struct GpuRuntimes {
    /// Gives the CUDA GPU whose memory an address is in.
    pub cuda: Option<fn(*const u8) -> Option<usize>>,
    pub has_other: bool,
}

impl GpuRuntimes {
    pub const NONE: Self = Self { cuda: None, has_other: false };

    /// A runtime can be loaded at any time, so each call asks the loader whether anything has been.
    #[inline]
    pub fn loaded() -> Self {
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
/// asked by itself: our own MPI is loaded too, and Python's modules keep theirs out of the global scope.
pub fn other_mpi() -> Option<CString> {
    // SAFETY: the names are C strings, nothing new is loaded, and the handle is closed once after its use.
    paths().into_iter().find(|path| unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return false;
        }
        let has = |symbol: &CStr| !libc::dlsym(library, symbol.as_ptr()).is_null();
        let is_other = has(c"PMPI_Init") && has(c"ompi_mpi_comm_world") != cfg!(open_mpi);
        libc::dlclose(library);
        is_other
    })
}
