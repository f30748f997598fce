//! What can be learnt of an Open MPI before it has started: its release, its parameters and its UCX.
//!
//! MPI's tool interface could tell the parameters, but it loads every component and fixes their parameters, some of which
//! `MPI_Init` has yet to set. So they are read from where Open MPI will find them.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, mem};

use allcomm_ucx_sys::bindings::{
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, UCS_THREAD_MODE_MULTI, ucp_lib_attr_t, ucs_status_t,
};
use allcomm_ucx_sys::rdma;
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

/// The folders of components beside `libmpi`: Open MPI's own, and Debian's.
const COMPONENT_FOLDERS: [&str; 2] = ["openmpi", "openmpi/lib/openmpi3"];

/// The release in a `library`'s name, such as `Open MPI v4.1.7rc1`, if it is Open MPI.
pub(super) fn release_in(library: &str) -> Option<[u32; 3]> {
    let text = library.strip_prefix("Open MPI v")?;
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(|digits| digits.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}

/// The MCA parameters that have been set.
#[derive(Default)]
pub(super) struct Parameters(HashMap<String, String>);

impl Parameters {
    /// Reads the site's file, the user's and the environment, of which the later wins. `mpirun --mca` sets the environment.
    pub fn read() -> Self {
        let of_user = env::home_dir().map(|home| home.join(".openmpi/mca-params.conf"));
        let mut all = Self::default();
        for file in [site_file(), of_user].into_iter().flatten() {
            all.0.extend(Self::parse(&fs::read_to_string(file).unwrap_or_default()).0);
        }
        all.0.extend(env::vars_os().filter_map(|(name, value)| {
            let name = name.to_str()?.strip_prefix("OMPI_MCA_")?;
            Some((name.into(), value.to_str()?.trim().into()))
        }));
        all
    }

    /// The parameters in the `text` of a file.
    pub fn parse(text: &str) -> Self {
        let settings = text.lines().filter_map(|line| line.split('#').next()?.split_once('='));
        Self(settings.map(|(name, value)| (name.trim().into(), value.trim().into())).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }
}

/// The installation's own file of parameters.
fn site_file() -> Option<PathBuf> {
    let libraries = library_folder()?;
    let mut folders = Vec::from_iter(env::var_os("OPAL_SYSCONFDIR").map(PathBuf::from));
    folders.push(libraries.with_file_name("etc"));
    if libraries.starts_with("/usr/lib") || libraries.starts_with("/usr/lib64") {
        folders.push("/etc/openmpi".into());
        folders.push(format!("/etc/openmpi-{}", env::consts::ARCH).into());
    }
    folders.iter().map(|folder| folder.join("openmpi-mca-params.conf")).find(|file| file.exists())
}

/// The folder from which `libmpi` has been loaded.
fn library_folder() -> Option<PathBuf> {
    // SAFETY: zeros are a valid description to overwrite, and the name ends with a NUL. `dladdr` only looks the address up,
    // and on success gives a string that lives as long as the library, which is never unloaded.
    let file = unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        let function = libc::dlsym(libc::RTLD_DEFAULT, c"PMPI_Init_thread".as_ptr());
        if libc::dladdr(function, &mut found) == 0 {
            return None;
        }
        CStr::from_ptr(found.dli_fname)
    };
    let file = fs::canonicalize(OsStr::from_bytes(file.to_bytes())).ok()?;
    file.parent().map(Path::to_owned)
}

/// The ports that are up on Mellanox's adapters. For others, such as Omni-Path's and EFA's, Open MPI doesn't choose UCX.
pub(super) fn preferred_ports() -> Vec<String> {
    let has_mellanox_driver = |port: &String| {
        let device = port.split(':').next().unwrap_or_default();
        let driver = fs::read_link(format!("/sys/class/infiniband/{device}/device/driver"));
        driver.is_ok_and(|path| path.file_name().unwrap_or_default().as_bytes().starts_with(b"mlx"))
    };
    rdma::active_ports().into_iter().filter(has_mellanox_driver).collect()
}

/// Whether Open MPI has a UCX transport, and the UCX which that links says that it has no threads.
///
/// The loader's own `libucp.so.0` may be another one, and would then take the place of Open MPI's. UCX hooks the calls that
/// free memory only when it is first used, so asking it leaves Open MPI free to install its own hooks.
pub(super) fn ucx_lacks_threads() -> bool {
    let Some(query) = library_query() else { return false };
    let field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL.into();
    let mut attributes = ucp_lib_attr_t { field_mask, ..Default::default() };
    // SAFETY: the call needs no context, and the attributes can be written.
    unsafe { query(&mut attributes) };
    attributes.max_thread_level != UCS_THREAD_MODE_MULTI
}

type LibraryQuery = unsafe extern "C" fn(*mut ucp_lib_attr_t) -> ucs_status_t;

/// The `ucp_lib_query` that Open MPI's transport would call.
fn library_query() -> Option<LibraryQuery> {
    const NAME: &CStr = c"ucp_lib_query";
    // SAFETY: the names end with a NUL, and a look-up runs no code.
    let loaded = |name: &CStr| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    // Open MPI 5 has the component inside `libmpi`, and Open MPI 4 in a file of its own.
    let is_built_in = !loaded(c"mca_pml_ucx_component").is_null();
    let component = if is_built_in { None } else { Some(open_component()?.into_raw()) };
    // A component's symbols are bound to the program's libraries first, and then to its own.
    let mut function = loaded(NAME);
    if let Some(component) = component
        && function.is_null()
    {
        // SAFETY: the component is never closed, and the name ends with a NUL.
        function = unsafe { libc::dlsym(component, NAME.as_ptr()) };
    }
    // SAFETY: ucp.h gives the function this signature, and a null pointer becomes `None`.
    unsafe { mem::transmute::<*mut libc::c_void, Option<LibraryQuery>>(function) }
}

fn open_component() -> Option<Library> {
    let libraries = library_folder()?;
    COMPONENT_FOLDERS.iter().find_map(|folder| {
        let file = libraries.join(folder).join("mca_pml_ucx.so");
        // SAFETY: only UCX has initialisers, and they have no preconditions.
        unsafe { Library::open(Some(file), RTLD_LAZY | RTLD_LOCAL) }.ok()
    })
}

#[test]
fn only_open_mpi_has_a_release() {
    assert_eq!(release_in("Open MPI v4.1.7rc1"), Some([4, 1, 7]));
    assert_eq!(release_in("MPICH Version: 4.0.2"), None);
}

#[test]
fn comments_in_a_file_of_parameters_are_skipped() {
    let parameters = Parameters::parse("# btl = self\n pml=ob1 \npml = ^ucx # Slow here.\n");
    assert_eq!(parameters.get("pml"), Some("^ucx"));
    assert_eq!(parameters.get("btl"), None);
}
