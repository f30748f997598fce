//! Wrong programs get an error or a warning that says what is wrong.

use std::ffi::OsStr;

use allcomm_launch::{Job, Outcome, TempFolder};

use crate::common::{preloaded, ranks, stories};

/// Runs a `story` with one `variable` set.
fn tell(story: &str, variable: &str, value: impl AsRef<OsStr>) -> Outcome {
    preloaded(Job::new(ranks())).env(variable, value).run(stories(), &[story])
}

/// Returns a job of two ranks that Open MPI ends with no pause between its signals. No rank may be in
/// `MPI_Finalize` when another fails, since the launcher can then hang.
fn job_that_ends_quickly() -> Job {
    preloaded(Job::new(2)).launcher_env("OMPI_MCA_odls_base_sigkill_timeout", "0")
}

#[track_caller]
fn succeeds_saying(outcome: &Outcome, words: &str) {
    outcome.assert_mentions(words);
    outcome.assert_success();
}

#[track_caller]
fn fails_saying(outcome: &Outcome, words: &str) {
    outcome.assert_mentions(words);
    outcome.assert_failure();
}

#[test]
fn wrong_calls_reach_the_error_handler() {
    let errors = tell("errors", "ALLCOMM_WARN_AFTER", "500ms");
    succeeds_saying(&errors, "rank 1 passed 2 x i32");
    errors.assert_mentions("rank 0 sends 8 bytes to rank 1, which expects 4");
    errors.assert_mentions("rank 0 called barrier");
    fails_saying(&tell("mismatch", "ALLCOMM_WARN_AFTER", "500ms"), "rank 0 called barrier");
}

#[test]
fn a_late_rank_is_named() {
    succeeds_saying(&tell("late", "ALLCOMM_WARN_AFTER", "500ms"), "has waited 500ms for rank 1");
    fails_saying(&tell("late", "ALLCOMM_TIMEOUT", "1s"), "gave up after 1s");
}

#[test]
fn a_started_call_that_differs_or_is_late_is_reported() {
    let job = || preloaded(Job::new(2)).env("ALLCOMM_WARN_AFTER", "500ms");
    let differing = job().run(stories(), &["unlike", "counts"]);
    succeeds_saying(&differing, "non-blocking all_reduce");
    differing.assert_mentions("2 x i32");
    succeeds_saying(&job().run(stories(), &["unlike", "late"]), "has waited 500ms for rank 1");
}

#[test]
fn a_wrong_variable_is_explained() {
    fails_saying(&tell("late", "ALLCOMM_HOST_ROUTE", "fast"), "accepts auto, shm, mpi");
}

#[test]
fn a_trace_has_every_call() {
    let scratch = TempFolder::new().unwrap();
    let trace = scratch.path().join("trace.json");
    succeeds_saying(&tell("progress", "ALLCOMM_TRACE", &trace), "taken over");
    assert_eq!(std::fs::read_to_string(trace).unwrap().matches("\"barrier\"").count(), 2 * ranks());
}

#[test]
fn calls_that_differ_are_reported_though_a_sender_has_gone_on() {
    let table = [
        ("long", "rank 0 sends 8 bytes to rank 1, which expects 4"),
        ("part", "rank 1 sends 8 bytes to rank 0, which expects 4"),
        ("no root", "with root 1"),
        ("operator", "with max"),
        ("other call", "rank 0 called all_reduce"),
        ("roots, a barrier", "the same earlier calls"),
        ("roots, a receiver", "made different calls"),
        ("roots for ever", "with root 1"),
    ];
    for (fault, words) in table {
        let outcome = job_that_ends_quickly().run(stories(), &["eager", fault]);
        fails_saying(&outcome, words);
        assert!(!outcome.stderr.contains(": not "), "{fault}:\n{}", outcome.stderr);
    }
}

#[test]
fn a_difference_that_no_receiver_meets_is_reported_at_the_end() {
    let outcome = preloaded(Job::new(2)).run(stories(), &["eager", "roots"]);
    fails_saying(&outcome, "made different calls");
    assert!(!outcome.stderr.contains(": not "), "{}", outcome.stderr);
}

#[test]
fn a_sender_that_must_wait_says_why_the_program_hangs() {
    let table = [
        ("first", "shm", "in a communicator's first collective"),
        ("full", "shm", "for rank 1, after rank 0's own calls on this communicator: broadcast"),
        ("not eager", "mpi", "for rank 1, after rank 0's own calls on this communicator: none"),
    ];
    for (place, route, words) in table {
        let job = job_that_ends_quickly().env("ALLCOMM_TIMEOUT", "1s");
        let outcome = job.env("ALLCOMM_HOST_ROUTE", route).run(stories(), &["held", place]);
        fails_saying(&outcome, words);
        outcome.assert_mentions("a message that this one sends after the call");
    }
}

#[test]
fn ranks_that_differ_in_taking_over_are_refused() {
    let job = Job::new(2).rank_env(1, "ALLCOMM_TAKE_OVER", "0");
    let outcome = preloaded(job).run(stories(), &["types"]);
    fails_saying(&outcome, "ranks 0 and 1 differ in ALLCOMM_TAKE_OVER");
}

#[test]
fn a_broadcast_into_more_room_is_delivered_with_one_warning() {
    for route in ["shm", "mpi"] {
        let outcome = tell("room", "ALLCOMM_HOST_ROUTE", route);
        outcome.assert_success();
        let warnings = outcome.stderr.matches("they are delivered").count();
        assert_eq!(warnings, ranks() - 1, "{}", outcome.stderr);
    }
}
