//! The thread level that `init` asks for if the program has named none.
//!
//! That is `MPI_THREAD_MULTIPLE`, with one exception. At that level Open MPI leaves out a UCX that was built without threads,
//! and goes on over TCP. At any other level it keeps that UCX. MPICH locks around UCX itself, and so loses nothing.
//!
//! Open MPI's ranks can talk only if all of them have chosen UCX or none has, and they can't confer before `MPI_Init`. So a
//! rank asks for less exactly where Open MPI would give UCX to a program with no threads. Then ours start wherever such a
//! program does. A job on one node is the exception, which all its ranks know: it has no use for the network.

use std::fmt;

use super::open_mpi::{self, Parameters};
use crate::model::config::ThreadLevel;
use crate::sys::launcher;
use crate::transport::thread_level::WHY_LOWERED;

/// The first release of Open MPI 4.1 that looks at the host's devices before it prefers UCX.
const FIRST_TO_LOOK: [u32; 3] = [4, 1, 1];

/// What decides whether Open MPI chooses UCX.
struct Site {
    release: [u32; 3],
    parameters: Parameters,
    is_one_node: bool,
    /// The ports that are up, on the adapters for which Open MPI prefers UCX.
    ports: Vec<String>,
}

/// Why Open MPI chooses UCX.
#[derive(Debug, PartialEq, Eq)]
enum Use {
    /// It may use nothing else, so `MPI_Init` would fail.
    Required,
    /// Its release or its parameters put UCX first, whatever the host has.
    Preferred,
    /// It finds this port.
    ForPort(String),
}

impl fmt::Display for Use {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Open MPI's UCX has no threads, so at MPI_THREAD_MULTIPLE Open MPI would ")?;
        match self {
            Self::Required => f.write_str("have no transport (its pml is ucx)"),
            Self::Preferred => f.write_str("leave UCX out"),
            Self::ForPort(port) => write!(f, "leave UCX out, and RDMA on {port} with it"),
        }
    }
}

impl Site {
    fn use_of_ucx(&self) -> Option<Use> {
        let pml = self.parameters.get("pml").unwrap_or_default();
        let (is_exclusion, list) = pml.strip_prefix('^').map_or((false, pml), |list| (true, list));
        let names = Vec::from_iter(list.split(',').map(str::trim).filter(|name| !name.is_empty()));
        if !names.is_empty() && names.contains(&"ucx") == is_exclusion {
            return None;
        }
        if names == ["ucx"] {
            return Some(Use::Required);
        }
        if self.is_one_node {
            return None;
        }
        if let Some(port) = self.ports.first() {
            return Some(Use::ForPort(port.clone()));
        }
        let takes_any = |names: [&str; 2]| {
            names.into_iter().find_map(|name| self.parameters.get(name)) == Some("any")
        };
        let takes_any_device = takes_any(["pml_ucx_tls", "opal_common_ucx_tls"])
            && takes_any(["pml_ucx_devices", "opal_common_ucx_devices"]);
        (takes_any_device || self.release < FIRST_TO_LOOK).then_some(Use::Preferred)
    }
}

/// Chooses the level for the MPI `library` of that name, which has yet to be started.
pub(super) fn choose(library: &str) -> ThreadLevel {
    let Some(release) = open_mpi::release_in(library) else { return ThreadLevel::Multiple };
    let site = Site {
        release,
        parameters: Parameters::read(),
        is_one_node: launcher::is_on_one_node(),
        ports: open_mpi::preferred_ports(),
    };
    // UCX is asked last, so that it is loaded only where Open MPI is about to load it too.
    match site.use_of_ucx() {
        Some(reason) if open_mpi::ucx_lacks_threads() => {
            WHY_LOWERED.get_or_init(|| reason.to_string());
            ThreadLevel::Funneled
        }
        _ => ThreadLevel::Multiple,
    }
}

#[test]
fn less_is_asked_only_where_open_mpi_would_use_ucx() {
    const PORT: &str = "mlx5_0:1";
    let for_port = || Some(Use::ForPort(PORT.into()));
    let any_device = "pml_ucx_tls = any\nopal_common_ucx_devices = any";
    for (release, parameters, nodes, port, expected) in [
        ([5, 0, 8], "", 2, Some(PORT), for_port()),
        ([5, 0, 8], "", 2, None, None),
        ([5, 0, 8], "", 1, Some(PORT), None),
        ([4, 1, 4], "pml = ^ucx", 2, Some(PORT), None),
        ([4, 1, 4], "pml = ^cm, ucx", 2, Some(PORT), None),
        ([4, 1, 4], "pml = ob1", 2, Some(PORT), None),
        ([4, 1, 4], "pml = ^cm", 2, Some(PORT), for_port()),
        ([4, 1, 4], "pml = ucx,ob1", 2, Some(PORT), for_port()),
        ([4, 1, 4], "pml = ucx,ob1", 2, None, None),
        ([4, 1, 4], "pml = ucx", 1, None, Some(Use::Required)),
        ([4, 1, 4], any_device, 2, None, Some(Use::Preferred)),
        ([4, 1, 4], "pml_ucx_tls = any", 2, None, None),
        ([4, 0, 3], "", 2, None, Some(Use::Preferred)),
    ] {
        let site = Site {
            release,
            parameters: Parameters::parse(parameters),
            is_one_node: nodes == 1,
            ports: Vec::from_iter(port.map(String::from)),
        };
        assert_eq!(site.use_of_ucx(), expected, "{release:?}, {parameters:?}, {nodes}, {port:?}");
    }
}
