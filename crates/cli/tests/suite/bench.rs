//! `allcomm bench`.

use std::mem::discriminant;

use allcomm::table::Collective;
use allcomm_launch::{Job, Outcome};
use serde_json::Value;

use crate::program::{command, few_ranks, launch, run, run_without_mpi, without_gpu};

const ALL: &str =
    "all-reduce all-gather reduce-scatter broadcast reduce gather scatter all-to-all send-recv";

/// This is time enough for a few calls in each batch.
const BRIEFLY: &str = "--seconds 0.002";

fn on_processes(job: Job, arguments: &str) -> Outcome {
    let outcome = launch(job, &format!("bench {arguments}"));
    outcome.assert_success();
    outcome
}

fn on_threads(threads: usize, arguments: &str) -> Outcome {
    let outcome = run_without_mpi(&mut command(&format!("bench {arguments} --threads {threads}")));
    outcome.assert_success();
    outcome
}

fn json(outcome: Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap()
}

fn count_lines(outcome: &Outcome, first_word: &str) -> usize {
    let first_words = outcome.stdout.lines().filter_map(|line| line.split(' ').next());
    first_words.filter(|&word| word == first_word).count()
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

/// Returns the sizes that a collective has for 1 byte and for 1 KiB, and its bus factor.
fn sizes_and_bus_factor(name: &str, ranks: usize) -> ([u32; 2], f64) {
    match (name, ranks) {
        ("broadcast" | "reduce" | "send-recv", _) => ([8, 1024], 1.0),
        ("all-reduce", 2) => ([8, 1024], 1.0),
        ("all-reduce", 3) => ([8, 1024], 4.0 / 3.0),
        // The others have a block for each rank.
        (_, 2) => ([16, 1024], 1.0 / 2.0),
        (_, 3) => ([24, 1032], 2.0 / 3.0),
        _ => unreachable!("no test has {ranks} ranks"),
    }
}

#[test]
fn mpi_json_has_the_real_sizes_and_the_bandwidths_of_nccl_tests() {
    let ranks = few_ranks();
    let arguments = format!("{ALL} --sizes 1,1KiB --peers mpi,copy {BRIEFLY} --json");
    let report = json(on_processes(Job::new(ranks), &arguments));
    assert_eq!(report["format_version"], 1);
    assert_eq!(report["ranks"], ranks);
    assert_eq!(report["nodes"], 1);
    assert!(report["mpi"].as_str().unwrap().contains("MPI"));
    assert_eq!(report["thread_level"], "multiple");
    assert!(report["gpu"].is_null());

    // Each collective has a row for each of two sizes, and a summary for each of two peers.
    let rows = list(&report["rows"]);
    let summaries = list(&report["summaries"]);
    assert_eq!(rows.len(), 18);
    assert_eq!(summaries.len(), 18);
    for (index, name) in ALL.split(' ').enumerate() {
        let rows = &rows[2 * index..][..2];
        let (sizes, bus_factor) = sizes_and_bus_factor(name, ranks);
        for (row, bytes) in rows.iter().zip(sizes) {
            assert_eq!(row["collective"], name);
            assert_eq!(row["bytes"], bytes);
            assert!(number(&row["calls"]) >= 7.0);
            let time = number(&row["time_us"]);
            assert_close(&row["algbw_gb_s"], f64::from(bytes) / time / 1e3);
            assert_close(&row["busbw_gb_s"], f64::from(bytes) / time / 1e3 * bus_factor);
            assert_eq!(peer_names(row), ["mpi", "copy"]);
            assert_close(&row["peers"][0]["ratio"], number(&row["peers"][0]["time_us"]) / time);
        }
        for (peer, summary) in summaries[2 * index..][..2].iter().enumerate() {
            let small = number(&rows[0]["peers"][peer]["ratio"]);
            let large = number(&rows[1]["peers"][peer]["ratio"]);
            assert_close(&summary["geometric_mean"], (small * large).sqrt());
            assert_close(&summary["minimum"], small.min(large));
        }
    }
}

/// Checks that a `line` of a table has these `labels`, and then so many `figures`.
#[track_caller]
fn assert_cells(line: &str, labels: &[&str], figures: usize) {
    let cells = Vec::from_iter(line.split_whitespace());
    let Some(rest) = cells.strip_prefix(labels) else { panic!("{line}") };
    assert_eq!(rest.len(), figures, "{line}");
    assert!(rest.iter().all(|cell| cell.parse().is_ok_and(f64::is_finite)), "{line}");
}

#[test]
fn mpi_the_table_has_a_line_for_each_size_and_the_route_that_ran() {
    for route in ["shm", "mpi"] {
        let job = Job::new(2).env("ALLCOMM_HOST_ROUTE", route);
        let outcome = on_processes(job, &format!("all-reduce --sizes 8,32KiB {BRIEFLY}"));
        outcome.assert_mentions(&format!("ALLCOMM_HOST_ROUTE={route}"));
        outcome.assert_mentions("; MPI_THREAD_MULTIPLE");
        outcome.assert_mentions("ALLCOMM_THREAD_LEVEL=single shows them at their best");
        let (_, table) = outcome.stdout.split_once("all-reduce, f64 on the host\n").unwrap();
        let lines = Vec::from_iter(table.lines());
        let [header, small, large, mean, minimum] = lines[..] else { panic!("{table}") };
        assert!(lines.iter().all(|line| line.len() == header.len()), "{table}");
        let header = Vec::from_iter(header.split_whitespace()).join(" ");
        assert_eq!(header, "size route time us algbw GB/s busbw GB/s mpi us ratio");
        assert_cells(small, &["8", "B", route], 5);
        assert_cells(large, &["32", "KiB", route], 5);
        assert_cells(mean, &["geomean"], 1);
        assert_cells(minimum, &["minimum"], 1);
    }
}

#[test]
fn mpi_processes_give_the_fields_and_rows_that_threads_do() {
    let ranks = few_ranks();
    let arguments = format!("{ALL} --sizes 8,256KiB {BRIEFLY} --json");
    let processes = json(on_processes(Job::new(ranks), &arguments));
    let threads = json(on_threads(ranks, &arguments));
    for (key, value) in processes.as_object().unwrap() {
        assert_eq!(discriminant(&threads[key]), discriminant(value), "{key}");
    }
    assert_eq!(processes["threads"], false);
    assert_eq!(threads["threads"], true);
    assert_eq!(threads["format_version"], 1);
    assert_eq!(threads["ranks"], ranks);
    assert_eq!(threads["mpi"], "none");
    assert!(threads["not_run"]["mpi"].as_str().unwrap().contains("threads"));
    assert_eq!(list(&threads["rows"]).len(), 18);
    for (of_threads, of_processes) in list(&threads["rows"]).iter().zip(list(&processes["rows"])) {
        for key in ["collective", "bytes", "route"] {
            assert_eq!(of_threads[key], of_processes[key]);
        }
        assert!(number(&of_threads["time_us"]) > 0.0, "{of_threads}");
        assert!(peer_names(of_threads).is_empty(), "{of_threads}");
    }
}

#[test]
fn threads_say_what_they_lack_and_keep_the_other_peers() {
    let text = on_threads(3, "all-reduce --sizes 8 --seconds 0 --memory shared").stdout;
    for words in ["3 rank(s) on 1 node(s), as threads", "; no MPI", "mpi was not run: "] {
        assert!(text.contains(words), "{words}: {text}");
    }
    assert!(on_threads(3, "gather --sizes 8 --seconds 0 --peers copy").stdout.contains("copy us"));
    let outcome = on_threads(3, "exact-sum --lengths 1,20000 --calls 2");
    assert_eq!(count_lines(&outcome, "dot"), 6, "{}", outcome.stdout);
}

#[test]
fn mpi_a_bad_argument_says_what_is_accepted() {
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
        ("calls --threads 1", "at least two ranks"),
        ("calls scan all-reduce --threads 2", "no row's name contains `all-reduce`"),
        ("calls barrier --sizes long --threads 2", "none of the rows"),
        ("transposes --grids 8x8", "such as 64 or 96x80x50"),
        ("transposes --grids 8x0x8", "at least one cell"),
        ("transposes --grids 9999999", "fewer than 2^31"),
        ("transposes --memory host,device --threads 2", "give it alone"),
        ("broadcast --graph", "--graph needs --memory device"),
        ("send-recv --enqueue --memory device", "can't be enqueued"),
        ("broadcast --peers gloo", "copy-mpi"),
        ("broadcast --peers nccl", "nccl needs --memory device"),
    ] {
        let outcome = run(&mut command(&format!("bench {arguments}")));
        outcome.assert_failure();
        assert!(outcome.stderr.contains(advice), "{arguments}: {}", outcome.stderr);
    }
}

#[test]
fn mpi_device_memory_names_the_driver_if_there_is_no_gpu() {
    let outcome = launch(without_gpu(2), "bench all-reduce --memory device");
    outcome.assert_failure();
    outcome.assert_mentions("libcuda.so.1");
}

#[test]
fn mpi_exact_sum_has_a_row_for_each_call_length_and_spread() {
    let outcome = on_processes(Job::new(few_ranks()), "exact-sum --lengths 1,20000 --calls 2");
    outcome.assert_mentions("; MPI_THREAD_MULTIPLE");
    assert_eq!(count_lines(&outcome, "sum"), 6);
    assert_eq!(count_lines(&outcome, "dot"), 6);
}

#[test]
fn mpi_ranks_that_share_a_core_get_one_warning() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let cpu = allowed.trim().split([',', '-']).next().unwrap();
    for arguments in ["broadcast --sizes 8 --seconds 0", "exact-sum --lengths 1 --calls 1"] {
        for ranks in [1, 2] {
            let outcome = on_processes(Job::new(ranks).wrap(&["taskset", "-c", cpu]), arguments);
            let warnings = outcome.stderr.matches("ranks share 1 core(s)").count();
            assert_eq!(warnings, ranks - 1, "{arguments}: {}", outcome.stderr);
        }
    }
}

/// Checks that a benchmark has rows of these `sizes` on processes, beside MPI, and on threads, alone.
fn assert_rows_on_processes_and_threads(arguments: &str, sizes: &[u64]) {
    let arguments = format!("{arguments} {BRIEFLY} --json");
    let assert_rows = |report: Value, peers: &[&str]| {
        let rows = list(&report["rows"]);
        assert_eq!(Vec::from_iter(rows.iter().map(|row| row["bytes"].clone())), sizes);
        for row in rows {
            assert_eq!(peer_names(row), peers);
            assert_eq!(row["route"], "shm");
        }
    };
    assert_rows(json(on_processes(Job::new(few_ranks()), &arguments)), &["mpi"]);
    assert_rows(json(on_threads(3, &arguments)), &[]);
}

#[test]
fn mpi_halos_run_on_processes_and_on_threads() {
    assert_rows_on_processes_and_threads("halo --sizes 8,1KiB", &[8, 968, 8, 968]);
}

#[test]
fn mpi_transposes_are_right_in_every_way_on_uneven_and_empty_pencils() {
    let arguments = "transposes --grids 1,19x18x21 --seconds 0 --json";
    let processes = json(on_processes(Job::new(4), arguments));
    for (report, peers) in [(processes, &["mpi"][..]), (json(on_threads(3, arguments)), &[])] {
        let rows = list(&report["rows"]);
        // There are two kinds of array, and two orders of axes.
        assert_eq!(rows.len(), 4 * 2);
        assert_eq!(list(&report["summaries"]).len(), 4 * peers.len());
        assert!(rows.iter().all(|row| peer_names(row) == peers && row["route"] == "shm"));
        assert_eq!(rows[1]["grid"], "19x18x21");
        assert_eq!(rows[1]["bytes"], 19 * 18 * 21 * 16);
    }
}

#[test]
fn mpi_checkpoints_run_on_processes_and_on_threads() {
    let folder = allcomm_launch::TempFolder::new().unwrap();
    let arguments = format!("checkpoint --sizes 10KiB --folder {}", folder.path().display());
    assert_rows_on_processes_and_threads(&arguments, &[10_648]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn mpi_ping_pong_runs_on_processes_and_on_threads() {
    assert_rows_on_processes_and_threads("ping-pong --sizes 1,200KiB", &[8, 204_800]);
}

#[test]
fn mpi_composite_calls_run_beside_their_peer() {
    let arguments = format!("composite --sizes 8,64KiB {BRIEFLY} --json");
    let report = json(on_processes(Job::new(few_ranks()), &arguments));
    let rows = list(&report["rows"]);
    assert!(rows.len() >= 5 * 2);
    assert!(rows.iter().all(|row| peer_names(row) == ["mpi"]));
}

#[test]
fn mpi_every_short_call_gives_the_right_result_on_both_sides() {
    let report =
        json(on_processes(without_gpu(few_ranks()), "calls --sizes short --seconds 0 --json"));
    let rows = list(&report["rows"]);
    for row in rows {
        let is_beside_us = row["collective"] == "start_all_reduce beside blocking";
        assert_eq!(peer_names(row), [if is_beside_us { "blocking" } else { "mpi" }], "{row}");
    }
    for &collective in Collective::ALL.iter().filter(|collective| collective.definition().is_some())
    {
        for name in [collective.to_string(), format!("start_{collective}")] {
            let is_timed = |row: &Value| row["collective"].as_str().unwrap().starts_with(&name);
            assert!(rows.iter().any(is_timed), "{name} has no row");
        }
    }
    assert!(report["not_run"]["gpu"].is_string(), "{}", report["not_run"]);
}

#[test]
fn mpi_calls_are_picked_by_name_and_size_and_the_worst_comes_last() {
    let arguments = "calls all_to_all_varying strided --skip start_ --sizes medium --seconds 0";
    let text = on_processes(without_gpu(2), arguments).stdout;
    let lines = Vec::from_iter(text.lines().filter(|line| line.contains("97.7 KiB")));
    let mut names =
        Vec::from_iter(lines.iter().map(|line| line.trim().split("  ").next().unwrap()));
    names.sort_unstable();
    assert_eq!(names, ["all_to_all_varying", "shared all_to_all_varying", "strided send_receive"]);
    let ratios = lines.iter().map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
    assert!(ratios.rev().is_sorted(), "{text}");
}
