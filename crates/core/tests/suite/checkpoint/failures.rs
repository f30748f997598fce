//! What goes wrong around a checkpoint. The old file and the field stay as they were, and the communicator goes on.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, ptr, thread};

use allcomm::ErrorKind::{InvalidArgument, Io, Mismatch, PeerFailed};
use allcomm::{Communicator, Config, ErrorKind, Halo, Order, Result};
use allcomm_launch::{Job, TempFolder};

use super::stored::{CELLS, WRITTEN, with_header};
use super::{Part, names_in, number};
use crate::common::limits::Limit;
use crate::common::{fails, on_threads, parents_folder, still_works};

/// Asserts that `rank` has failed with this `kind`, and that all ranks have heard the `words`.
#[track_caller]
fn fails_on(
    world: &Communicator,
    rank: usize,
    result: Result<()>,
    kind: ErrorKind,
    words: &[&str],
) {
    fails(result, if world.rank() == rank { kind } else { PeerFailed }, words);
    still_works(world);
}

/// Asserts that the `folder` has only the file that the test began with.
#[track_caller]
fn assert_untouched(folder: &Path) {
    assert_eq!(names_in(folder), ["field.npy"]);
    assert_eq!(fs::read(folder.join("field.npy")).unwrap(), WRITTEN);
}

/// Writes a mesh with so many `cells` on each rank.
fn write_mesh(world: &Communicator, path: &Path, cells: usize) -> Result<()> {
    Halo::indexed(world, cells, &[])?.write(path, &vec![0.0; cells])
}

#[test]
fn a_file_that_is_not_the_fields_is_refused() {
    let header = |descr, shape| {
        with_header(&format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n"))
    };
    let table: [(Vec<u8>, ErrorKind, &[&str]); _] = [
        (header("'<i8'", "(3, 4, 5)"), InvalidArgument, &["holds int64", "field is float64"]),
        (header("'<f4'", "(3, 4, 5)"), InvalidArgument, &["holds float32", "field is float64"]),
        (header("'<f8'", "(5, 4, 3)"), InvalidArgument, &["[5, 4, 3]", "[3, 4, 5]"]),
        (header("'<f8'", "(60,)"), InvalidArgument, &["[60]", "[3, 4, 5]"]),
        (header("[('x', '<f8')]", "(3, 4, 5)"), InvalidArgument, &["'x'", "float64"]),
        (header("'|O'", "(3, 4, 5)"), InvalidArgument, &["|O", "float64"]),
        (header("'<f8'", &"(".repeat(9000)), Io, &["too many brackets"]),
        (
            header("'<f8'", &format!("{}1{}", "[')',".repeat(50), "]".repeat(50))),
            Io,
            &["too many brackets"],
        ),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".into(), Io, &["too long"]),
        (WRITTEN[..WRITTEN.len() - 1].into(), Io, &["has 607 bytes", "calls for 608"]),
        (WRITTEN[..50].into(), Io, &["no valid .npy header"]),
        (b"PK\x03\x04 is how an .npz starts".into(), Io, &["no valid .npy header"]),
        (Vec::new(), Io, &["no valid .npy header"]),
    ];
    let folder = TempFolder::new().unwrap();
    let path = |index: usize| folder.path().join(format!("{index}.npy"));
    for (index, (bytes, ..)) in table.iter().enumerate() {
        fs::write(path(index), bytes).unwrap();
    }
    on_threads(2, Config::new(), |world| {
        let Part { halo, places } = Part::new(&world, CELLS, Order::C);
        let mut field = vec![-1.0; places.len()];
        for (index, (_, kind, words)) in table.iter().enumerate() {
            let error = fails(halo.read(path(index), &mut field), *kind, words);
            assert!(error.to_string().contains(&format!("{index}.npy")), "{error}");
        }
        fails(halo.read(path(99), &mut field), Io, &["99.npy", "No such file"]);
        fails(halo.read(folder.path(), &mut field), Io, &["not a regular file"]);
        assert!(field.iter().all(|&cell| cell == -1.0));
        still_works(&world);
    });
}

#[test]
fn a_mistake_on_one_rank_is_an_error_on_all() {
    let folder = TempFolder::new().unwrap();
    let folder = folder.path();
    let path = folder.join("field.npy");
    fs::write(&path, WRITTEN).unwrap();
    on_threads(3, Config::new(), |world| {
        let Part { halo, places } = Part::new(&world, CELLS, Order::C);
        let mut field = vec![-1.0; places.len()];
        let own_path = if world.rank() == 1 { folder.join("other.npy") } else { path.clone() };
        fails(halo.write(&own_path, &field), Mismatch, &["field.npy", "other.npy"]);
        fails(halo.read(&own_path, &mut field), Mismatch, &["field.npy", "other.npy"]);
        let short = &mut field[usize::from(world.rank() == 2)..];
        fails_on(&world, 2, halo.write(&path, short), InvalidArgument, &["rank 2 passed a field"]);
        fails_on(&world, 2, halo.read(&path, short), InvalidArgument, &["rank 2 passed a field"]);
        fails_on(&world, 0, halo.write(folder.join("no/such.npy"), &field), Io, &["No such file"]);
        fails_on(&world, 0, halo.write(folder, &field), Io, &["not a regular file"]);
        fails(halo.write(folder.join("new/"), &field), InvalidArgument, &["names no file"]);
        assert!(field.iter().all(|&cell| cell == -1.0));
    });
    assert_untouched(folder);
}

#[test]
fn a_write_follows_links_and_keeps_permissions() {
    let folder = TempFolder::new().unwrap();
    let [latest, circle, old] =
        ["latest", "circle", "old.npy"].map(|name| folder.path().join(name));
    symlink("old.npy", &latest).unwrap();
    symlink("circle", &circle).unwrap();
    // The first write finds a link to nothing.
    on_threads(2, Config::new(), |world| write_mesh(&world, &latest, 1).unwrap());
    fs::set_permissions(&old, Permissions::from_mode(0o640)).unwrap();
    on_threads(2, Config::new(), |world| {
        let part = Part::new(&world, CELLS, Order::C);
        part.halo.write(&latest, &part.field(number, -1.0)).unwrap();
        fails(write_mesh(&world, &circle, 1), Io, &["symbolic links"]);
    });
    assert!(latest.is_symlink());
    assert_eq!(fs::read(&old).unwrap(), WRITTEN);
    assert_eq!(fs::metadata(&old).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(names_in(folder.path()), ["circle", "latest", "old.npy"]);
}

#[test]
fn the_leftovers_of_other_files_go_once_they_are_old_and_not_locked() {
    let folder = TempFolder::new().unwrap();
    let make = |name: &str, days: u64| {
        let file = File::create(folder.path().join(name)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(days * 86_400)).unwrap();
        file
    };
    make(".allcomm-0-new.partial", 0);
    make(".allcomm-0-old.partial", 2);
    make("the users.partial", 2);
    let locked = make(".allcomm-0-locked.partial", 2);
    locked.lock().unwrap();
    on_threads(1, Config::new(), |world| {
        write_mesh(&world, &folder.path().join("field.npy"), 1).unwrap();
    });
    let kept =
        [".allcomm-0-locked.partial", ".allcomm-0-new.partial", "field.npy", "the users.partial"];
    assert_eq!(names_in(folder.path()), kept);
}

const FOLDER: &str = "CHECKPOINT_FOLDER";

/// A job of two processes, and a folder that has the old `field.npy`. The `parents` folder is that, except on a rank.
fn job_in(parents: Option<&TempFolder>) -> (Job, PathBuf) {
    let Some(folder) = parents.map(TempFolder::path) else {
        return (Job::new(2), env::var_os(FOLDER).unwrap().into());
    };
    fs::write(folder.join("field.npy"), WRITTEN).unwrap();
    (Job::new(2).env(FOLDER, folder), folder.into())
}

#[test]
fn mpi_a_rank_with_a_size_limit_or_another_folder_fails_all() {
    let parents = parents_folder();
    let (job, folder) = job_in(parents.as_ref());
    job.test(|| {
        let world = allcomm::init().unwrap();
        let part = Part::new(&world, CELLS, Order::C);
        let name = Path::new("field.npy");
        env::set_current_dir(&folder).unwrap();
        part.assert_reads(name, number, -1.0);

        let limit = (world.rank() == 1).then(Limit::no_large_files);
        fails_on(&world, 1, write_mesh(&world, name, 1 << 20), Io, &["ulimit -f"]);
        drop(limit);

        let other = TempFolder::new().unwrap();
        if world.rank() == 1 {
            env::set_current_dir(other.path()).unwrap();
            fs::write(name, WRITTEN).unwrap();
        }
        fails_on(&world, 1, write_mesh(&world, name, 1), Io, &["one file system"]);
        let mut field = part.field(number, -1.0);
        fails(part.halo.read(name, &mut field), Mismatch, &["ranks 0 and 1 see different files"]);
    });
    assert_untouched(&folder);
}

/// Rank 0 is killed as soon as its partial file is there. Writing and flushing 64 MiB takes far longer than seeing that.
#[test]
fn mpi_a_killed_write_leaves_the_old_file_and_the_next_write_clears_up() {
    let parents = parents_folder();
    let (job, folder) = job_in(parents.as_ref());
    let path = folder.join("field.npy");
    let write_until_killed = || {
        let world = allcomm::init().unwrap();
        if world.rank() == 0 {
            let folder = folder.clone();
            thread::spawn(move || {
                while names_in(&folder).len() < 2 {}
                // SAFETY: the call takes no address.
                unsafe { libc::raise(libc::SIGKILL) };
            });
        }
        write_mesh(&world, &path, 4 << 20).unwrap();
    };
    job.test_outcome(write_until_killed, |outcome| outcome.assert_failure());
    assert_eq!(fs::read(&path).unwrap(), WRITTEN);
    assert_eq!(names_in(&folder).len(), 2);
    on_threads(2, Config::new(), |world| write_mesh(&world, &path, 1).unwrap());
    assert_eq!(names_in(&folder), ["field.npy"]);
}

/// Mounts a file system of 1 MiB on the `folder`, for this thread and those that it starts.
fn mount_small_disk(folder: &Path) {
    let folder = CString::new(folder.as_os_str().as_bytes()).unwrap();
    let tmpfs = c"tmpfs".as_ptr();
    // SAFETY: each string is terminated, and a change of propagation takes null for the others.
    unsafe {
        assert_eq!(libc::unshare(libc::CLONE_NEWNS), 0);
        let private = libc::MS_REC | libc::MS_PRIVATE;
        assert_eq!(libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), private, ptr::null()), 0);
        assert_eq!(libc::mount(tmpfs, folder.as_ptr(), tmpfs, 0, c"size=1m".as_ptr().cast()), 0);
    }
}

#[test]
#[ignore = "needs namespaces"]
fn hosts_a_full_disk_leaves_the_old_file() {
    let folder = TempFolder::new().unwrap();
    let folder = folder.path();
    let on_small_disk = || {
        mount_small_disk(folder);
        let path = folder.join("field.npy");
        fs::write(&path, WRITTEN).unwrap();
        on_threads(3, Config::new(), |world| {
            let error = write_mesh(&world, &path, 100_000).unwrap_err();
            assert!(error.to_string().contains("No space left"), "{error}");
            still_works(&world);
        });
        assert_untouched(folder);
    };
    thread::scope(|scope| scope.spawn(on_small_disk).join().unwrap());
}
