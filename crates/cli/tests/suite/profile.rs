//! `allcomm profile`.

use std::fs;
use std::path::Path;

use allcomm_launch::{Job, TempFolder};
use serde_json::Value;

use crate::program::{command, launch, run};

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Checks what every profile must show, and returns the times of the all-reduces.
fn profile(job: Job, arguments: &str) -> Value {
    let folder = TempFolder::new().unwrap();
    let json = folder.path().join("json");
    let trace = folder.path().join("trace");
    let line = format!("profile {arguments} --json {} --trace {}", json.display(), trace.display());
    let outcome = launch(job, &line);
    outcome.assert_success();
    outcome.assert_mentions("times as long as the second");
    let report = read_json(&json);
    let events = read_json(&trace);
    let ranks = events.as_array().unwrap().iter().filter(|event| event["name"] == "process_name");
    assert_eq!(report["ranks"], ranks.count());
    assert_ne!(report["shared"]["first"]["set_up_us"], 0.0);
    assert_eq!(report["shared"]["second"]["set_up_us"], 0.0);
    report["all_reduce"].clone()
}

#[test]
fn mpi_on_one_node_nothing_crosses_the_network() {
    for dtype in ["f16", "f64", "i32"] {
        let calls = profile(Job::new(2), &format!("--shape 100x90 --dtype {dtype} --range -5,9"));
        let rest = &calls["mean_of_the_rest"];
        assert_eq!(rest["network_us"], 0.0);
        assert_ne!(rest["reduction_us"], 0.0);
        assert_ne!(rest["copies_us"], 0.0);
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn mpi_hosts_set_up_a_buffer_once_and_use_the_network() {
    let calls = profile(Job::new(3).hosts(&[0, 0, 1]), "--shape 100x90 --iterations 3");
    assert_ne!(calls["first"]["set_up_us"], 0.0);
    assert_eq!(calls["second"]["set_up_us"], 0.0);
    assert_ne!(calls["second"]["network_us"], 0.0);
}

#[test]
fn bad_arguments_are_named() {
    for (bad, words) in [
        ("--shape=10y", "1000x1000"),
        ("--range=2,1", "lower first"),
        ("--iterations=2", "3.."),
        ("--iterations=99999999999", "..=10000000"),
        ("--shape=9999999x9999999", "the limit is"),
        ("--shape=99999999999x99999999999", "the limit is"),
    ] {
        let outcome = run(&mut command(&format!("profile {bad}")));
        assert!(outcome.stderr.contains(words), "{bad}: {}", outcome.stderr);
    }
}
