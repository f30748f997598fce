//! How the ranks of several nodes find each other, and what they say when they can't.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use allcomm::ErrorKind::{InvalidArgument, Timeout, Unavailable};
use allcomm::{Communicator, Config, Result};
use allcomm_launch::{Accident, Job, Network, Starter, host_address, own_rank};

use super::by_hand;
use crate::common::{fails, parents_folder, still_works, ucx_job};

/// Asserts that the communicator works, and that its information has all these `words`.
#[track_caller]
fn works_with(world: &Communicator, words: &[&str]) {
    still_works(world);
    let info = world.info().unwrap().to_string();
    assert!(words.iter().all(|word| info.contains(word)), "not {words:?}:\n{info}");
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_take_the_route_to_the_store_past_loopback_and_a_decoy() {
    let job = ucx_job(&[0, 0, 1, 1]).network(Network::Misleading);
    job.test(|| works_with(&allcomm::init().unwrap(), &["UCX 1.", "tcp/eth0", "eth0 (10.77.0."]));

    // The store's name stands for loopback on its own host.
    let by_name = r#"MASTER_ADDR=$(sed 's/.$/0/' /proc/sys/kernel/hostname) exec "$@""#;
    let job =
        by_hand(&[0, 0, 1, 2]).network(Network::Misleading).wrap(&["sh", "-c", by_name, "sh"]);
    job.test(|| works_with(&allcomm::init().unwrap(), &["tcp/eth0", "eth0 (10.77.0."]));
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_use_the_interface_that_is_named_and_no_other() {
    let job = by_hand(&[0, 1]).network(Network::Misleading);
    let job = job.rank_env(0, "ALLCOMM_INTERFACE", " ETH1 ").rank_env(
        1,
        "ALLCOMM_INTERFACE",
        "10.78.0.2",
    );
    job.env("ALLCOMM_TIMEOUT", "20s").test(|| {
        let world = allcomm::init().unwrap();
        Accident::Cut.befall(world.rank());
        works_with(&world, &["tcp/eth1", "eth1 (10.78.0.", "from ALLCOMM_INTERFACE"]);
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_explain_an_interface_that_is_wrong() {
    let job = || by_hand(&[0, 1]).network(Network::Misleading).env("ALLCOMM_TIMEOUT", "2s");
    job().rank_env(1, "ALLCOMM_INTERFACE", "ib0").test(|| {
        let words = [r#"ALLCOMM_INTERFACE is "ib0""#, "eth0 (10.77.0.2)"];
        assert_eq!(fails(allcomm::init(), Unavailable, &words).ranks(), [1]);
    });
    job().env("ALLCOMM_INTERFACE", "lo").test(|| {
        fails(allcomm::init(), Unavailable, &["only a loopback address", "ALLCOMM_INTERFACE"]);
    });
    job().env("ALLCOMM_INTERFACE", "docker0").test(|| {
        let kind = if own_rank() == 0 { Timeout } else { Unavailable };
        fails(allcomm::init(), kind, &["172.17.0.1"]);
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_keep_out_a_rank_whose_token_is_wrong_or_missing() {
    let job = || by_hand(&[0, 1]).env("ALLCOMM_TIMEOUT", "2s");
    job().rank_env(1, "ALLCOMM_TOKEN", "open barley").test(|| {
        if own_rank() == 0 {
            assert_eq!(fails(allcomm::init(), Timeout, &["rank 1"]).ranks(), [1]);
        } else {
            let error = fails(allcomm::init(), Unavailable, &["different tokens", "10.77.0.1"]);
            assert!(!error.to_string().contains("barley"), "{error}");
        }
    });
    job().env("ALLCOMM_TOKEN", "").test(|| {
        fails(allcomm::init(), InvalidArgument, &["ALLCOMM_TOKEN", "other hosts can reach"]);
    });
}

/// Runs `body` on ranks that have only a folder in common, and gives it that.
fn with_a_folder(job: Job, body: impl FnOnce(&Path)) {
    const FOLDER: &str = "SHARED_FOLDER";
    let folder = parents_folder();
    let path = folder.as_ref().map(|folder| folder.path().to_owned()).unwrap_or_default();
    let job = job.started_by(Starter::Nobody).env(FOLDER, path).mostly_idle();
    job.test(|| body(&PathBuf::from(env::var_os(FOLDER).unwrap())));
}

/// Joins so many ranks, which swap their bytes through files in a `folder`.
fn join_through(folder: &Path, size: usize, config: Config) -> Result<Communicator> {
    let file = |rank: usize| folder.join(rank.to_string());
    let read = |rank| {
        while !file(rank).exists() {
            thread::sleep(Duration::from_millis(5));
        }
        Ok(fs::read(file(rank))?)
    };
    allcomm::join(own_rank(), size, config, |own| {
        let draft = file(own_rank()).with_extension("draft");
        fs::write(&draft, own)?;
        fs::rename(draft, file(own_rank()))?;
        (0..size).map(read).collect()
    })
}

#[test]
fn processes_join_through_a_scheduler_of_their_own() {
    with_a_folder(Job::new(3), |folder| {
        let alone = |reply: fn(Vec<u8>) -> Vec<Vec<u8>>| {
            allcomm::join(0, 2, Config::new(), |own| Ok(reply(own)))
        };
        fails(alone(|own| vec![own]), InvalidArgument, &["1 values for 2 ranks"]);
        fails(alone(|own| vec![Vec::new(), own]), InvalidArgument, &["in rank order"]);
        works_with(&join_through(folder, 3, Config::new()).unwrap(), &["Unix sockets"]);
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_join_through_a_scheduler_of_their_own() {
    with_a_folder(Job::new(4).hosts(&[0, 1, 0, 2]), |folder| {
        let world = join_through(folder, 4, Config::new()).unwrap();
        assert_eq!(world.node_count(), 3);
        works_with(&world, &["tcp/eth0"]);
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_that_cannot_connect_name_both_addresses() {
    let addresses = [0, 1].map(|host| host_address(host).to_string());
    let addresses = addresses.each_ref().map(String::as_str);
    with_a_folder(Job::new(2).hosts(&[0, 1]).env("ALLCOMM_LINK_TIMEOUT", "1s"), |folder| {
        Accident::Cut.befall(1);
        let outcome = join_through(folder, 2, Config::new().timeout(Duration::from_secs(3)));
        let kind = if own_rank() == 0 { Timeout } else { Unavailable };
        assert_eq!(fails(outcome, kind, &addresses).ranks(), [1 - own_rank()]);
    });
}

#[test]
fn a_child_of_a_rank_is_refused_and_its_parents_job_goes_on() {
    const CHILD: &str = "IS_A_CHILD";
    Job::new(2).started_by(Starter::AllcommRun).env("ALLCOMM_TIMEOUT", "30s").test(|| {
        if env::var_os(CHILD).is_some() {
            fails(allcomm::init(), InvalidArgument, &["is a child of rank 1"]);
            // A receipt would count it among the ranks.
            std::process::exit(0);
        }
        let world = allcomm::init().unwrap();
        if world.rank() == 1 {
            let mut child = Command::new(env::current_exe().unwrap());
            assert!(child.args(env::args().skip(1)).env(CHILD, "1").status().unwrap().success());
        }
        still_works(&world);
        still_works(&allcomm::init().unwrap());
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_a_program_that_ignores_a_timeout_exits_with_a_failure() {
    let body = || {
        let world = allcomm::init_with(Config::new().timeout(Duration::from_secs(1))).unwrap();
        if world.rank() == 1 {
            thread::sleep(Duration::from_secs(2));
        }
        let _ = world.barrier();
    };
    by_hand(&[0, 1]).test_outcome(body, |outcome| {
        assert_eq!(outcome.statuses[0].code(), Some(1));
        outcome.assert_mentions("ending the job: Timeout");
    });
}
