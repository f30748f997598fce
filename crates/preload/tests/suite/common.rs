//! Building MPI programs, and launching them with the library.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use allcomm_launch::{Job, Launcher, mpi_crawls};

/// These make a Fortran program use `mpif.h`, the module `mpi`, and the module `mpi_f08`.
pub const FORTRAN_BINDINGS: [&str; 3] = ["-DBINDING=77", "-DBINDING=90", "-DBINDING=8"];

pub fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("liballcomm_preload.so")
}

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(name)
}

/// Runs a `compiler`, and returns the path of its output, which has that `file_name`. Each command runs
/// once in a process, however many tests ask for it.
pub fn compile(compiler: &mut Command, file_name: &str) -> PathBuf {
    static OUTPUTS: Mutex<BTreeMap<String, Arc<OnceLock<PathBuf>>>> = Mutex::new(BTreeMap::new());
    let command = format!("{compiler:?}");
    let output = OUTPUTS.lock().unwrap().entry(command.clone()).or_default().clone();
    let run = || {
        let mut hasher = DefaultHasher::new();
        command.hash(&mut hasher);
        let folder = folder().join(format!("{:016x}", hasher.finish()));
        fs::create_dir_all(&folder).unwrap();
        // Another process may be running the last output, so this one takes its place only once it is whole.
        let partial = folder.join(std::process::id().to_string());
        let finished = compiler.arg("-o").arg(&partial).output().unwrap();
        assert!(finished.status.success(), "{}", String::from_utf8_lossy(&finished.stderr));
        fs::rename(partial, folder.join(file_name)).unwrap();
        folder.join(file_name)
    };
    output.get_or_init(run).clone()
}

/// Returns the folder for what the tests compile.
pub fn folder() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("preload");
    fs::create_dir_all(&folder).unwrap();
    folder
}

pub fn mpicc() -> PathBuf {
    Launcher::find().unwrap().compiler().unwrap()
}

pub fn build_c(name: &str) -> PathBuf {
    compile(Command::new(mpicc()).arg(source(name)).arg("-O1"), "program")
}

pub fn build_fortran(name: &str, flags: &[&str]) -> PathBuf {
    let mut compiler = Command::new(mpicc().to_str().unwrap().replace("mpicc", "mpifort"));
    compile(compiler.arg(source(name)).arg("-fallow-argument-mismatch").args(flags), "program")
}

/// Builds the program that has many short stories, with these `flags`.
pub fn stories_with(flags: &[&str]) -> PathBuf {
    let files = ["main.c", "valid.c", "ahead.c", "started.c", "wrong.c", "device.c"];
    let sources = files.map(|file| source("stories").join(file));
    compile(Command::new(mpicc()).args(sources).arg("-pthread").args(flags), "program")
}

pub fn stories() -> PathBuf {
    stories_with(&[])
}

/// Returns the number of ranks for a test that works on two or on three.
pub fn ranks() -> usize {
    if mpi_crawls(3) { 2 } else { 3 }
}

/// Gives `job` the library, and has it print its statistics.
pub fn preloaded(job: Job) -> Job {
    job.env("LD_PRELOAD", library()).env("ALLCOMM_STATS", "1")
}

/// Returns the first number on the line of the statistics that has `label`, or 0 if there is none.
pub fn calls(text: &str, label: &str) -> usize {
    let line = text.lines().find(|line| line.contains(label));
    line.and_then(|line| line.split_whitespace().find_map(|word| word.parse().ok())).unwrap_or(0)
}
