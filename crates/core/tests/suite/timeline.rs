//! `ALLCOMM_TRACE` and `ALLCOMM_STATS`, in a program that knows nothing of them.

use std::time::Duration;

use allcomm_launch::{Job, in_rank};
use serde_json::Value;

use crate::common::{fails, parents_folder, still_works};

#[test]
fn mpi_the_late_rank_is_named_and_shows_in_the_timeline() {
    let folder = parents_folder();
    let path = folder.as_ref().map(|folder| folder.path().join("trace.json")).unwrap_or_default();
    if !in_rank() {
        std::fs::write(&path, "an earlier run's").unwrap();
    }
    let body = || {
        let world = allcomm::init().unwrap();
        if world.rank() == 1 {
            std::thread::sleep(Duration::from_millis(400));
        }
        still_works(&world);
    };
    Job::new(3).env("ALLCOMM_TRACE", &path).env("ALLCOMM_STATS", "1").test_outcome(
        body,
        |outcome| {
            outcome.assert_success();
            outcome.assert_mentions("the others waited most for rank 1");
            let events: Vec<Value> =
                serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
            let sum_of = |rank: usize| {
                let is_it =
                    |event: &&Value| event["pid"] == rank + 1 && event["name"] == "all_reduce";
                let event = events.iter().find(is_it).unwrap();
                let start = event["ts"].as_f64().unwrap();
                start..start + event["dur"].as_f64().unwrap()
            };
            let spans = Vec::from_iter((0..3).map(sum_of));
            let late = spans[1].start;
            assert!(spans[0].start < late && late < spans[0].end + 100.0, "{events:?}");
            assert!(events.iter().any(|event| event["pid"] == 3 && event["name"] == "waiting"));
        },
    );
}

#[test]
fn mpi_a_file_that_cannot_be_written_fails_init() {
    Job::new(2).env("ALLCOMM_TRACE", "/no/such/folder").test(|| {
        fails(allcomm::init(), allcomm::ErrorKind::Io, &["ALLCOMM_TRACE"]);
    });
}
