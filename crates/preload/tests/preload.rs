//! Runs C, Fortran and Python programs with the library and without.

mod common;

use std::path::Path;
use std::process::Command;

use allcomm_launch::{Job, Outcome, mpi_crawls};
use common::{build, calls, library, preloaded, ranks, source};

/// The program prints the same both ways, and all its calls are counted under `label`.
#[track_caller]
fn compare(job: impl Fn() -> Job, (program, args): (&Path, &[&str]), label: &str) {
    let [plain, ours] = [job(), preloaded(job())].map(|job| job.run(program, args));
    plain.assert_success();
    ours.assert_success();
    let made = calls(&plain.stdout, "calls ");
    assert_eq!(ours.stdout, plain.stdout);
    assert!(made > 0 && calls(&ours.stderr, label) == made, "{made} calls:\n{}", ours.stderr);
}

#[test]
fn c_gives_the_same_results() {
    let (_scratch, program) = build("collectives.c", &[]);
    compare(|| Job::new(ranks()), (&program, &[]), "shm  ");
    compare(|| Job::new(2).env("ALLCOMM_HOST_ROUTE", "mpi"), (&program, &[]), "mpi  ");
    compare(|| Job::new(2).env("ALLCOMM_TAKE_OVER", "0"), (&program, &[]), "TAKE_OVER=0");
}

#[test]
#[ignore = "needs root"]
fn hosts_take_calls_only_where_that_gains() {
    let (_scratch, program) = build("collectives.F90", &["-DBINDING=90"]);
    compare(|| Job::new(3).hosts(&[0, 1, 0]), (&program, &[]), "shm+mpi");
    compare(|| Job::new(2).hosts(&[0, 1]), (&program, &[]), "no two ranks");
    compare(
        || Job::new(2).hosts(&[0, 1]).env("ALLCOMM_REPRODUCIBLE", "1"),
        (&program, &[]),
        "mpi  ",
    );
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    preloaded(Job::new(3).hosts(&[0, 1, 0])).run(&program, &["types"]).assert_success();
}

#[test]
fn fortran_gives_the_same_results() {
    for binding in ["-DBINDING=77", "-DBINDING=90", "-DBINDING=8"] {
        let (_scratch, program) = build("collectives.F90", &[binding, "-fallow-argument-mismatch"]);
        compare(|| Job::new(ranks()), (&program, &[]), "shm  ");
    }
}

#[test]
#[ignore = "needs mpi4py"]
fn mpi4py_gives_the_same_results() {
    let python = std::env::var("PYTHON").unwrap_or("python3".into());
    let script = source("collectives.py");
    compare(|| Job::new(3), (python.as_ref(), &[script.to_str().unwrap()]), "shm  ");
}

fn tell(program: &Path, story: &str, variables: &[(&str, &str)]) -> Outcome {
    let job = variables
        .iter()
        .fold(preloaded(Job::new(ranks())), |job, (name, value)| job.env(name, value));
    job.run(program, &[story])
}

#[test]
fn valid_programs_are_not_broken() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    let table = [
        ("types", vec![("user's operator", 1), ("shm  ", 2 * ranks() + 4)]),
        ("communicators", vec![("intercommunicator", 1), ("too many", 35 + ranks() % 2 + 2)]),
        ("progress", vec![("shm  ", 2)]),
        ("ahead", vec![("shm  ", 21)]),
        ("first", vec![("shm  ", 14), ("too many", 0)]),
        ("far", vec![("shm  ", 4 * (5000 + 750) + 2 * (1 + 256))]),
        ("awake", vec![("shm  ", 2)]),
        ("threads", vec![("shm  ", 150)]),
        ("serialized", vec![("shm  ", 150)]),
        ("odd", vec![]),
        ("callback", vec![("shm  ", 2)]),
    ];
    for (story, counts) in table {
        let outcome = tell(&program, story, &[]);
        outcome.assert_success();
        for (label, count) in counts {
            assert_eq!(
                calls(&outcome.stderr, label),
                count,
                "{story}, {label}:\n{}",
                outcome.stderr
            );
        }
    }
}

#[test]
fn wrong_programs_are_reported() {
    let (scratch, program) = build("stories.c", &["-pthread"]);
    let warn = ("ALLCOMM_WARN_AFTER", "500ms");
    let trace = scratch.path().join("trace.json");
    let table = [
        ("errors", warn, true, "rank 1 passed 2 x i32"),
        ("mismatch", warn, false, "rank 0 called barrier"),
        ("late", warn, true, "has waited 500ms for rank 1"),
        ("late", ("ALLCOMM_TIMEOUT", "1s"), false, "gave up after 1s"),
        ("late", ("ALLCOMM_HOST_ROUTE", "fast"), false, "accepts auto, shm, mpi"),
        ("progress", ("ALLCOMM_TRACE", trace.to_str().unwrap()), true, "taken over"),
    ];
    for (story, variable, succeeds, words) in table {
        let outcome = tell(&program, story, &[variable]);
        outcome.assert_mentions(words);
        assert_eq!(outcome.status.success(), succeeds, "{}", outcome.output());
    }
    assert_eq!(std::fs::read_to_string(trace).unwrap().matches("\"barrier\"").count(), 2 * ranks());
}

#[test]
fn calls_that_differ_are_reported_though_a_sender_has_gone_on() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    let table = [
        ("long", "rank 0 sends 8 bytes to rank 1, which expects 4"),
        ("part", "rank 1 sends 8 bytes to rank 0, which expects 4"),
        ("no root", "with root 1"),
        ("operator", "with max"),
        ("other call", "rank 0 called all_reduce"),
        ("roots", "made different calls"),
        ("roots, a barrier", "the same earlier calls"),
        ("roots, a receiver", "made different calls"),
        ("roots for ever", "with root 1"),
    ];
    for (fault, words) in table {
        let outcome = preloaded(Job::new(2)).run(&program, &["eager", fault]);
        outcome.assert_failure();
        outcome.assert_mentions(words);
        assert!(!outcome.stderr.contains(": not "), "{fault}:\n{}", outcome.stderr);
    }
}

#[test]
fn a_sender_that_must_wait_says_why_the_program_hangs() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    let table = [
        ("first", "shm", "in a communicator's first collective"),
        ("full", "shm", "for rank 1, after rank 0's own calls on this communicator: broadcast"),
        ("not eager", "mpi", "for rank 1, after rank 0's own calls on this communicator: none"),
    ];
    for (place, route, words) in table {
        let job = Job::new(2).env("ALLCOMM_TIMEOUT", "1s").env("ALLCOMM_HOST_ROUTE", route);
        let outcome = preloaded(job).run(&program, &["held", place]);
        outcome.assert_failure();
        outcome.assert_mentions(words);
        outcome.assert_mentions("a message that this one sends after the call");
    }
}

#[test]
fn ranks_that_differ_in_taking_over_are_refused() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    let job = Job::new(2).rank_env(1, "ALLCOMM_TAKE_OVER", "0");
    let outcome = preloaded(job).run(&program, &["types"]);
    outcome.assert_failure();
    outcome.assert_mentions("ranks 0 and 1 differ in ALLCOMM_TAKE_OVER");
}

/// Open MPI 4 and 5 each lack some of the other's functions, and the loader refuses a library that links to one that is missing.
#[test]
#[cfg(open_mpi)]
fn one_build_serves_open_mpi_4_and_5() {
    let symbols = |which: &str| {
        let output = Command::new("nm").args(["-D", which]).arg(library()).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let needed = symbols("--undefined-only");
    let defined = symbols("--defined-only");
    assert!(needed.contains("PMPI_Allreduce\n") && !needed.contains("MPIX_"), "{needed}");
    for name in ["MPIX_Bcast_init", "MPI_Bcast_init", "MPI_Isendrecv", "MPI_Psend_init"] {
        assert!(defined.contains(name) && !needed.contains(name), "{name}");
    }
}

#[test]
fn a_broadcast_into_more_room_is_delivered_with_one_warning() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    for route in ["shm", "mpi"] {
        let outcome = tell(&program, "room", &[("ALLCOMM_HOST_ROUTE", route)]);
        outcome.assert_success();
        assert_eq!(
            outcome.stderr.matches("they are delivered").count(),
            ranks() - 1,
            "{}",
            outcome.stderr
        );
    }
}

#[test]
fn threads_make_communicators_while_others_are_set_up() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    let ranks = if mpi_crawls(4) { 2 } else { 4 };
    let outcome = preloaded(Job::new(ranks)).run(&program, &["contexts"]);
    outcome.assert_success();
    let taken = if ranks == 2 { 200 } else { 400 };
    assert_eq!(calls(&outcome.stderr, "taken over"), taken, "{}", outcome.stderr);
}

#[test]
fn a_handle_that_is_reused_at_once_gets_its_own_state() {
    let (_scratch, program) = build("stories.c", &["-pthread", "-DPAUSES_IN_FREE", "-rdynamic"]);
    let outcome = preloaded(Job::new(2)).run(&program, &["reuse"]);
    outcome.assert_success();
    assert_eq!(calls(&outcome.stderr, "taken over"), 20, "{}", outcome.stderr);
}

#[test]
fn a_forked_child_leaves_the_job_alone() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    let outcome = tell(&program, "children", &[]);
    outcome.assert_success();
    assert_eq!(outcome.stderr.matches("forked child").count(), 2 * ranks(), "{}", outcome.stderr);
    assert_eq!(calls(&outcome.stderr, "shm  "), 4, "{}", outcome.stderr);
}

/// Builds a library beside `program` that has only these `symbols`, and returns its path.
fn stand_in(program: &Path, name: &str, symbols: &str) -> String {
    let source = program.with_file_name("library.c");
    let library = program.with_file_name(name);
    std::fs::write(&source, format!("int {symbols};")).unwrap();
    let built = Command::new("cc").arg("-shared").arg(source).arg("-o").arg(&library).status();
    assert!(built.unwrap().success());
    library.to_str().unwrap().into()
}

#[test]
fn calls_pass_through_once_a_rank_loads_another_gpu_runtime() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    let table = [
        ("libamdhip64.so.6", 1),
        ("libhsa-runtime64.so.1", 1),
        ("libze_loader.so.1", 1),
        ("libharmless.so", 0),
    ];
    for (name, passed) in table {
        let library = stand_in(&program, name, "nothing");
        let outcome = preloaded(Job::new(2)).run(&program, &["load", &library]);
        outcome.assert_success();
        let counts = ["GPU runtime", "taken over"].map(|label| calls(&outcome.stderr, label));
        assert_eq!(counts, [passed, 3 - passed], "{name}:\n{}", outcome.stderr);
    }
}

#[test]
fn an_mpi_of_the_other_abi_is_refused_whatever_its_name() {
    let (_scratch, program) = build("stories.c", &["-pthread"]);
    for (symbols, is_open_mpi) in [("PMPI_Init", false), ("PMPI_Init, ompi_mpi_comm_world", true)] {
        let library = stand_in(&program, "libvendor.so", symbols);
        let outcome = preloaded(Job::new(1)).run(&program, &["load first", &library]);
        if is_open_mpi == cfg!(open_mpi) {
            outcome.assert_success();
        } else {
            outcome.assert_failure();
            outcome.assert_mentions(
                "libvendor.so, but liballcomm_preload.so was built for another MPI",
            );
        }
    }
}

#[test]
fn a_process_without_mpi_is_left_alone() {
    let mut grep = Command::new("grep");
    grep.args(["Threads", "/proc/self/status"])
        .env("LD_PRELOAD", library())
        .env("ALLCOMM_STATS", "1");
    let output = grep.output().unwrap();
    assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"Threads:\t1\n"[..], &b""[..]));
}
