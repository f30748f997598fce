//! `allcomm bench`, run as a user would. No test depends on how long a call takes.

use std::mem::discriminant;
use std::process::Command;

use allcomm_launch::{Job, Outcome};
use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_allcomm");
const ALL: &str =
    "all-reduce all-gather reduce-scatter broadcast reduce gather scatter all-to-all send-recv";

fn bench(job: Job, arguments: &str) -> Outcome {
    let line = format!("bench --seconds 0.005 {arguments}");
    job.run(PROGRAM, &line.split(' ').collect::<Vec<_>>())
}

fn report(job: Job, arguments: &str) -> Value {
    let outcome = bench(job, &format!("{arguments} --json"));
    outcome.assert_success();
    serde_json::from_str(&outcome.stdout).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn peer_names(row: &Value) -> Vec<&str> {
    list(&row["peers"]).iter().map(|peer| peer["name"].as_str().unwrap()).collect()
}

#[track_caller]
fn assert_close(value: &Value, expected: f64) {
    approx::assert_relative_eq!(number(value), expected, max_relative = 1e-9);
}

#[test]
fn json_has_the_real_sizes_and_the_bandwidths_of_nccl_tests() {
    let report = report(Job::new(3), &format!("{ALL} --sizes 1,1KiB --peers mpi,copy"));
    for (key, value) in [("format_version", 1), ("ranks", 3), ("nodes", 1)] {
        assert_eq!(report[key], value, "{key}");
    }
    assert!(report["mpi"].as_str().unwrap().contains("MPI"));
    assert_eq!(report["thread_level"], "multiple");
    assert!(report["gpu"].is_null());

    let expected = [
        ("all-reduce", [8, 1024], 4.0 / 3.0),
        ("all-gather", [24, 1032], 2.0 / 3.0),
        ("reduce-scatter", [24, 1032], 2.0 / 3.0),
        ("broadcast", [8, 1024], 1.0),
        ("reduce", [8, 1024], 1.0),
        ("gather", [24, 1032], 2.0 / 3.0),
        ("scatter", [24, 1032], 2.0 / 3.0),
        ("all-to-all", [24, 1032], 2.0 / 3.0),
        ("send-recv", [8, 1024], 1.0),
    ];
    let rows = list(&report["rows"]);
    let summaries = list(&report["summaries"]);
    assert_eq!((rows.len(), summaries.len()), (18, 18));
    let tables = rows.chunks(2).zip(summaries.chunks(2));
    for ((name, sizes, bus_factor), (rows, summaries)) in expected.into_iter().zip(tables) {
        for (row, bytes) in rows.iter().zip(sizes) {
            assert_eq!((&row["collective"], &row["bytes"]), (&name.into(), &bytes.into()));
            assert!(number(&row["calls"]) >= 7.0);
            let time = number(&row["time_us"]);
            assert_close(&row["algbw_gb_s"], f64::from(bytes) / time / 1e3);
            assert_close(&row["busbw_gb_s"], f64::from(bytes) / time / 1e3 * bus_factor);
            assert_eq!(peer_names(row), ["mpi", "copy"]);
            assert_close(&row["peers"][0]["ratio"], number(&row["peers"][0]["time_us"]) / time);
        }
        for (peer, summary) in summaries.iter().enumerate() {
            let [a, b] = [0, 1].map(|size| number(&rows[size]["peers"][peer]["ratio"]));
            assert_close(&summary["geometric_mean"], (a * b).sqrt());
            assert_close(&summary["minimum"], a.min(b));
        }
    }
}

#[test]
fn the_table_has_a_line_for_each_size_and_the_route_that_ran() {
    for route in ["shm", "mpi"] {
        let job = Job::new(2).env("ALLCOMM_HOST_ROUTE", route);
        let outcome = bench(job, "all-reduce --sizes 8,32KiB");
        outcome.assert_success();
        outcome.assert_mentions(&format!("ALLCOMM_HOST_ROUTE={route}"));
        outcome.assert_mentions("; MPI_THREAD_MULTIPLE");
        outcome.assert_mentions("ALLCOMM_THREAD_LEVEL=single shows them at their best");
        let (_, table) = outcome.stdout.split_once("all-reduce, f64 on the host\n").unwrap();
        assert!(table.lines().all(|line| Some(line.len()) == table.find('\n')), "{table}");
        let lines: Vec<Vec<_>> = table.lines().map(|l| l.split_whitespace().collect()).collect();
        let [header, small, large, mean, minimum] = &lines[..] else { panic!("{table}") };
        assert_eq!(header.join(" "), "size route time us algbw GB/s busbw GB/s mpi us ratio");
        for (line, labels, figures) in [
            (small, &["8", "B", route][..], 5),
            (large, &["32", "KiB", route], 5),
            (mean, &["geomean"], 1),
            (minimum, &["minimum"], 1),
        ] {
            let rest = line.strip_prefix(labels).unwrap_or_else(|| panic!("{table}"));
            assert_eq!(rest.len(), figures, "{table}");
            assert!(rest.iter().all(|cell| cell.parse().is_ok_and(f64::is_finite)), "{table}");
        }
    }
}

fn on_threads(arguments: &str) -> String {
    let mut command = Command::new(PROGRAM);
    command.arg("bench").args(arguments.split(' ')).args(["--threads", "3"]);
    // Neither Open MPI nor MPICH can start with these.
    command.env("OMPI_MCA_pml", "absent").env("MPIR_CVAR_DEFAULT_THREAD_LEVEL", "absent");
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn threads_give_the_fields_and_rows_that_processes_do() {
    let arguments = format!("{ALL} --sizes 8,256KiB");
    let processes = report(Job::new(3), &arguments);
    let threads = on_threads(&format!("{arguments} --seconds 0.005 --json"));
    let threads: Value = serde_json::from_str(&threads).unwrap();
    for (key, value) in processes.as_object().unwrap() {
        assert_eq!(discriminant(&threads[key]), discriminant(value), "{key}");
    }
    assert_eq!((&processes["threads"], &threads["threads"]), (&false.into(), &true.into()));
    assert_eq!((&threads["format_version"], &threads["ranks"]), (&1.into(), &3.into()));
    assert_eq!(threads["mpi"], "none");
    assert!(threads["not_run"]["mpi"].as_str().unwrap().contains("threads"));
    assert_eq!(list(&threads["rows"]).len(), 18);
    for (ours, theirs) in list(&threads["rows"]).iter().zip(list(&processes["rows"])) {
        assert!(["collective", "bytes", "route"].iter().all(|key| ours[key] == theirs[key]));
        assert!(number(&ours["time_us"]) > 0.0 && peer_names(ours).is_empty(), "{ours}");
    }
}

#[test]
fn threads_say_that_there_is_no_mpi_and_keep_the_other_peers() {
    let text = on_threads("all-reduce --sizes 8 --seconds 0 --memory shared");
    for words in ["3 rank(s) on 1 node(s), as threads", "; no MPI", "mpi was not run: "] {
        assert!(text.contains(words), "{words}: {text}");
    }
    assert!(on_threads("gather --sizes 8 --seconds 0 --peers copy").contains("copy us"));
    let text = on_threads("exact-sum --lengths 1,20000 --calls 2");
    assert_eq!(text.lines().filter(|line| line.starts_with("dot ")).count(), 6, "{text}");
}

#[test]
fn a_bad_argument_says_what_is_accepted() {
    for (arguments, advice) in [
        ("--json", "<COLLECTIVE>"),
        ("scan", "all-reduce, all-gather"),
        ("broadcast --sizes 8,lots", "such as 8, 1KiB"),
        ("broadcast --sizes 0", "above zero"),
        ("broadcast --sizes 16GiB", "under 16 GiB"),
        ("broadcast --seconds nan", "number of seconds"),
        ("broadcast --seconds 1e300", "up to 86400"),
        ("exact-sum --calls 99999999999999", "1..=100000000"),
        ("exact-sum --lengths 0", "above zero"),
        ("exact-sum --lengths 1,99999999999999", "the limit is"),
        ("exact-sum --threads 1024 --lengths 99999999999", "each of 1024 rank(s)"),
        ("broadcast --threads 0", "from 1 to 1024"),
        ("broadcast --threads 2 --peers mpi", "mpi needs MPI"),
        ("send-recv --threads 1", "two ranks or more"),
        ("broadcast --graph", "--graph needs --memory device"),
        ("send-recv --enqueue --memory device", "can't be enqueued"),
        ("broadcast --peers gloo", "copy-mpi"),
        ("broadcast --peers nccl", "nccl needs --memory device"),
    ] {
        let output =
            Command::new(PROGRAM).arg("bench").args(arguments.split(' ')).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(advice), "{arguments}: {error}");
    }
}

#[test]
fn device_memory_without_a_gpu_names_the_driver() {
    let job = Job::new(2).env("CUDA_VISIBLE_DEVICES", "");
    let outcome = bench(job, "all-reduce --memory device");
    outcome.assert_failure();
    outcome.assert_mentions("libcuda.so.1");
}

#[test]
fn exact_sum_has_a_row_for_each_call_length_and_spread() {
    let arguments = ["bench", "exact-sum", "--lengths", "1,20000", "--calls", "2"];
    let outcome = Job::new(3).run(PROGRAM, &arguments);
    outcome.assert_success();
    outcome.assert_mentions("; MPI_THREAD_MULTIPLE");
    for call in ["sum ", "dot "] {
        assert_eq!(outcome.stdout.lines().filter(|line| line.starts_with(call)).count(), 6);
    }
}

#[test]
fn ranks_that_share_a_core_get_one_warning() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let cpu = allowed.trim().split([',', '-']).next().unwrap();
    for line in ["bench broadcast --sizes 8 --seconds 0", "bench exact-sum --lengths 1 --calls 1"] {
        for ranks in [1, 2] {
            let job = Job::new(ranks).wrap(&["taskset", "-c", cpu]);
            let outcome = job.run(PROGRAM, &line.split(' ').collect::<Vec<_>>());
            outcome.assert_success();
            let warnings = outcome.stderr.matches("ranks share 1 core(s)").count();
            assert_eq!(warnings, ranks - 1, "{line}: {}", outcome.stderr);
        }
    }
}

#[test]
fn halos_and_ping_pong_run_beside_mpi_or_on_threads() {
    let arguments = |line: &'static str| Vec::from_iter(line.split(' '));
    let halo = arguments("bench halo --sizes 8,1KiB --seconds 0.005 --json");
    let ping_pong = arguments("bench ping-pong --sizes 1,200KiB --seconds 0.005 --json");
    for (line, sizes) in [(halo, &[8, 968, 8, 968][..]), (ping_pong, &[8, 204_800])] {
        let processes = Job::new(3).run(PROGRAM, &line);
        processes.assert_success();
        let threads = Command::new(PROGRAM).args(&line).args(["--threads", "3"]).output().unwrap();
        for (json, peers) in [(processes.stdout.as_bytes(), &["mpi"][..]), (&threads.stdout, &[])] {
            let report: Value = serde_json::from_slice(json).unwrap();
            assert_eq!(
                Vec::from_iter(list(&report["rows"]).iter().map(|row| row["bytes"].clone())),
                sizes
            );
            assert!(
                list(&report["rows"])
                    .iter()
                    .all(|row| peer_names(row) == peers && row["route"] == "shm")
            );
        }
    }
}

#[test]
fn composite_calls_run_beside_mpi() {
    let line = "bench composite --sizes 8,64KiB --seconds 0.002 --json";
    let outcome = Job::new(3).run(PROGRAM, &Vec::from_iter(line.split(' ')));
    outcome.assert_success();
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert!(list(&report["rows"]).len() >= 5 * 2);
    assert!(list(&report["rows"]).iter().all(|row| peer_names(row) == ["mpi"]));
}
