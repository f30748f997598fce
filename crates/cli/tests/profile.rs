//! `allcomm profile`, run as a user would. No test depends on how long a call takes.

use allcomm_launch::{Job, Scratch};
use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_allcomm");

fn profile(job: Job, arguments: &str) -> Value {
    let folder = Scratch::new().unwrap();
    let [json, trace] = ["json", "trace"].map(|name| folder.path().join(name));
    let line = format!("profile {arguments} --json {} --trace {}", json.display(), trace.display());
    let outcome = job.run(PROGRAM, &line.split(' ').collect::<Vec<_>>());
    outcome.assert_success();
    outcome.assert_mentions("times as long as the second");
    let [report, events] = [json, trace]
        .map(|path| serde_json::from_slice::<Value>(&std::fs::read(path).unwrap()).unwrap());
    let ranks = events.as_array().unwrap().iter().filter(|event| event["name"] == "process_name");
    assert_eq!(report["ranks"], ranks.count());
    assert!(
        report["shared"]["first"]["set_up_us"] != 0.0
            && report["shared"]["second"]["set_up_us"] == 0.0
    );
    report["all_reduce"].clone()
}

#[test]
fn on_one_node_nothing_crosses_the_network() {
    for dtype in ["f16", "f64", "i32"] {
        let calls = profile(Job::new(2), &format!("--shape 100x90 --dtype {dtype} --range -5,9"));
        let rest = &calls["mean_of_the_rest"];
        assert!(
            rest["network_us"] == 0.0 && rest["reduction_us"] != 0.0 && rest["copies_us"] != 0.0
        );
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_set_up_a_buffer_once_and_use_the_network() {
    let calls = profile(Job::new(3).hosts(&[0, 0, 1]), "--shape 100x90 --iterations 3");
    assert!(calls["first"]["set_up_us"] != 0.0 && calls["second"]["set_up_us"] == 0.0);
    assert!(calls["second"]["network_us"] != 0.0);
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
        let output = std::process::Command::new(PROGRAM).args(["profile", bad]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
}
