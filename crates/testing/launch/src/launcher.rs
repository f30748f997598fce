//! Finds an MPI launcher, and knows which options each kind needs on this machine.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt, fs, io, thread};

/// A family of MPI implementations that share a launcher's options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// Open MPI 4 or 5.
    OpenMpi,
    /// MPICH, or a derivative that launches with Hydra.
    Mpich,
}

impl Flavor {
    /// The name that distributions use in packages and paths: `openmpi` or `mpich`.
    pub fn name(self) -> &'static str {
        match self {
            Self::OpenMpi => "openmpi",
            Self::Mpich => "mpich",
        }
    }
}

impl fmt::Display for Flavor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OpenMpi => "Open MPI",
            Self::Mpich => "MPICH",
        })
    }
}

/// Whether a job's ranks are spread over hosts made of network namespaces.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spread {
    OneHost,
    SeveralHosts,
}

/// An installed `mpirun`.
#[derive(Clone, Debug)]
pub struct Launcher {
    path: PathBuf,
    flavor: Flavor,
}

impl Launcher {
    /// The launcher that `MPIRUN` names, or else `mpirun` or `mpiexec` on `PATH`.
    pub fn find() -> io::Result<Self> {
        let not_found = |why: &str| Err(io::Error::new(io::ErrorKind::NotFound, why));
        if let Some(name) = env::var_os("MPIRUN").filter(|name| !name.is_empty()) {
            return match find_program(&name) {
                Some(path) => Self::at(path),
                None => not_found(&format!("MPIRUN is {name:?}, but there is no such program")),
            };
        }
        match find_program("mpirun").or_else(|| find_program("mpiexec")) {
            Some(path) => Self::at(path),
            None => not_found("neither mpirun nor mpiexec is on PATH; install MPI or set MPIRUN"),
        }
    }

    /// The launcher of one implementation, whether or not that is the system's default.
    pub fn of(flavor: Flavor) -> Option<Self> {
        let name = flavor.name();
        let side_by_side = [
            format!("mpirun.{name}"),                        // Debian
            format!("/usr/lib64/{name}/bin/mpirun"),         // Fedora
            format!("/usr/lib64/mpi/gcc/{name}/bin/mpirun"), // openSUSE
            format!("/usr/lib64/mpi/gcc/{name}5/bin/mpirun"),
            format!("/usr/lib64/mpi/gcc/{name}4/bin/mpirun"),
            format!("/opt/{name}/bin/mpirun"), // Arch
        ];
        let others = side_by_side.iter().filter_map(find_program).flat_map(Self::at);
        Self::find().into_iter().chain(others).find(|launcher| launcher.flavor == flavor)
    }

    /// The launcher at `path`.
    pub fn at(path: PathBuf) -> io::Result<Self> {
        let output = Command::new(&path).arg("--version").stdin(Stdio::null()).output()?;
        let version =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let says = |names: [&str; 2]| names.iter().any(|name| version.contains(name));
        let flavor = if says(["Open MPI", "OpenRTE"]) {
            Flavor::OpenMpi
        } else if says(["HYDRA", "Intel(R) MPI"]) {
            Flavor::Mpich
        } else {
            return Err(io::Error::other(format!(
                "{} is the launcher of neither Open MPI nor MPICH; its --version says: {}",
                path.display(),
                version.trim()
            )));
        };
        Ok(Self { path, flavor })
    }

    /// The implementation that the launcher belongs to.
    pub fn flavor(&self) -> Flavor {
        self.flavor
    }

    /// The launcher's program.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The compiler wrapper of the same installation, if its development files are there.
    pub fn compiler(&self) -> Option<PathBuf> {
        let name = self.path.file_name()?.to_str()?;
        let suffix = name.strip_prefix("mpirun").or(name.strip_prefix("mpiexec"))?;
        find_program(self.path.with_file_name(format!("mpicc{suffix}")))
    }

    /// Adds the options that fit `ranks` ranks onto this machine's cores.
    pub(crate) fn fit(&self, command: &mut Command, ranks: usize, spread: Spread) {
        let crowded = ranks > cores();
        // Hosts that share a machine would each bind their first rank to the same core.
        let bind = !crowded && spread == Spread::OneHost;
        match self.flavor {
            Flavor::OpenMpi => {
                command.arg("--allow-run-as-root");
                command.args(["--bind-to", if bind { "core:if-supported" } else { "none" }]);
                if !bind {
                    command.arg("--oversubscribe");
                }
                command.args(["--mca", "mpi_yield_when_idle", if crowded { "1" } else { "0" }]);
            }
            Flavor::Mpich => {
                command.args(["-bind-to", if bind { "core" } else { "none" }]);
            }
        }
    }
}

/// Whether each blocking MPI call of `ranks` ranks takes milliseconds here. They outnumber the
/// cores, and MPICH, unlike Open MPI, can't be told to yield while it waits.
pub fn mpi_crawls(ranks: usize) -> bool {
    ranks > cores() && Launcher::find().is_ok_and(|launcher| launcher.flavor == Flavor::Mpich)
}

/// Finds a program as a shell would: on `PATH`, unless its name has a slash.
pub fn find_program(name: impl AsRef<OsStr>) -> Option<PathBuf> {
    const EXECUTABLE_BITS: u32 = 0o111;
    let name = Path::new(&name);
    let runs = |path: &PathBuf| {
        fs::metadata(path)
            .is_ok_and(|file| file.is_file() && file.permissions().mode() & EXECUTABLE_BITS != 0)
    };
    if name.components().count() > 1 {
        return std::path::absolute(name).ok().filter(runs);
    }
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(name)).find(runs)
}

/// The cores we may use. Launchers give a rank a whole core, so hardware threads don't count.
pub(crate) fn cores() -> usize {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let physical: HashSet<String> = fs::read_dir("/sys/devices/system/cpu")
        .into_iter()
        .flatten()
        .flatten()
        .flat_map(|cpu| fs::read_to_string(cpu.path().join("topology/thread_siblings_list")))
        .collect();
    if physical.is_empty() { threads } else { threads.min(physical.len()) }
}
