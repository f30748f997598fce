//! A client and a listener in two network namespaces, which end with their processes.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use allcomm_ucx::ErrorKind::PeerLeft;
use allcomm_ucx::Options;

use crate::common::{Server, expect_passes, fails, run, start, this_test_again};

const IS_CLIENT: &str = "IS_CLIENT";
const IS_LISTENER: &str = "IS_LISTENER";

/// Returns a command that runs the calling test on a new host, with `variable` set.
fn on_a_new_host(variable: &str) -> Command {
    // UCX looks at the interfaces in `/sys`, which must be mounted again to show the new ones.
    const SCRIPT: &str = r#"mount -t sysfs sysfs /sys && exec "$0" "$@""#;
    let test = this_test_again(variable);
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "sh", "-c", SCRIPT]);
    command.arg(test.get_program()).args(test.get_args()).env(variable, "1");
    command.env("ALLCOMM_TOKEN", "two hosts").env("ALLCOMM_LINK_TIMEOUT", "2s");
    command
}

fn ip(commands: &str) {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    for words in commands.split(';').map(str::split_whitespace) {
        let status = Command::new("ip").args(words).env("PATH", &path).status().unwrap();
        assert!(status.success(), "{commands}");
    }
}

/// Gives this host an interface that leads nowhere, and that UCX prefers for having the default route.
fn add_decoy(number: u8) {
    ip(&format!(
        "link set lo up; link add docker0 up type veth peer name nowhere; link set nowhere up; \
         address add 172.17.0.{number}/16 dev docker0; route add default dev docker0"
    ));
}

/// Brings up this host's end of the link to the other.
fn add_addresses(number: u8) {
    ip(&format!(
        "link set wire up; address add 10.77.0.{number}/24 dev wire; \
         address add fd77::{number}/64 dev wire nodad"
    ));
}

async fn listen() {
    add_decoy(2);
    let client = std::os::unix::process::parent_id();
    ip(&format!("link add wire type veth peer name wire netns {client}"));
    add_addresses(2);
    let listener = start(Options::new()).listen("[::]:7000").unwrap();
    println!("\nlistening");
    loop {
        let endpoint = listener.accept().await.unwrap();
        while let Some(frames) = endpoint.receive().await.unwrap() {
            endpoint.send(frames).await.unwrap();
        }
    }
}

async fn connect() {
    add_decoy(1);
    let mut listener = Server(on_a_new_host(IS_LISTENER).stdout(Stdio::piped()).spawn().unwrap());
    let mut output = BufReader::new(listener.0.stdout.as_mut().unwrap()).lines();
    assert!(output.any(|line| line.unwrap() == "listening"));
    add_addresses(1);
    // The kernel takes a moment to mark the link as running.
    while std::fs::read_to_string("/sys/class/net/wire/operstate").unwrap().trim() != "up" {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }

    let ucx = start(Options::new());
    let echoing = async |address| {
        let endpoint = ucx.connect(address).await.unwrap();
        let bytes = vec![4u8; 5 << 20];
        endpoint.send([bytes.clone().into()]).await.unwrap();
        assert!(endpoint.receive().await.unwrap().unwrap()[0].as_slice::<u8>().unwrap() == bytes);
        endpoint
    };
    echoing("[fd77::2]:7000").await.close().await.unwrap();
    let endpoint = echoing("10.77.0.2:7000").await;

    ip("link set wire down");
    let cut_at = Instant::now();
    let (received, sent) =
        tokio::join!(endpoint.receive(), endpoint.send([vec![0u8; 5 << 20].into()]));
    fails(received, PeerLeft, "ALLCOMM_LINK_TIMEOUT");
    fails(sent, PeerLeft, "ALLCOMM_LINK_TIMEOUT");
    assert!(cut_at.elapsed() < allcomm_net::DEFAULT_LINK_TIMEOUT - Duration::from_secs(1));
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_talk_on_the_interface_of_their_route_until_it_is_cut() {
    if std::env::var_os(IS_LISTENER).is_some() {
        run(60, listen());
    } else if std::env::var_os(IS_CLIENT).is_some() {
        run(60, connect());
    } else {
        expect_passes(&mut on_a_new_host(IS_CLIENT));
    }
}
