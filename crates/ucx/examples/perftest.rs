//! Times an endpoint beside `ucx_perftest`, in turns, between two processes over TCP on loopback.
//!
//! ```text
//! cargo run --release -p allcomm-ucx --example perftest
//! ```
//!
//! Each of our messages has its number written at both ends, and checked; `ucx_perftest` checks nothing.
//! That tool opens port 13337 on all interfaces for a moment, so prefer a network namespace.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use allcomm_ucx::{Endpoint, Frame, Options, Ucx};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const TRANSPORT: [(&str, &str); 2] = [("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo")];
const ROUNDS: usize = 5;

/// The tool's name for it, the bytes, the messages, and whether each is answered.
const TESTS: [(&str, usize, u64, bool); 2] =
    [("tag_lat", 8, 20_000, true), ("tag_bw", 1 << 20, 1000, false)];

/// One side of a test. Returns the microseconds for a message to go one way.
async fn exchange(
    peer: &Endpoint,
    leads: bool,
    (_, bytes, count, answered): (&str, usize, u64, bool),
) -> Result<f64> {
    let mut frames = vec![Frame::from(vec![0u64; bytes / 8])];
    let start = Instant::now();
    for number in 0..count {
        for sends in
            [leads, !leads].into_iter().take(if answered || number == count - 1 { 2 } else { 1 })
        {
            if sends {
                let words = frames[0].as_mut_slice()?;
                words[0] = number;
                words[bytes / 8 - 1] = number;
                frames = peer.send(frames).await?;
            } else {
                frames[0].as_mut_slice()?[0] = u64::MAX;
                frames = peer.receive_into(frames).await?.ok_or("the peer has closed")?;
                let words: &[u64] = frames[0].as_slice()?;
                assert_eq!([words[0], words[bytes / 8 - 1]], [number; 2]);
            }
        }
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / count as f64 / if answered { 2.0 } else { 1.0 })
}

fn ucx_perftest((name, bytes, count, _): (&str, usize, u64, bool)) -> Result<f64> {
    let tool = || {
        let mut command = Command::new("timeout");
        command.args(["60", "ucx_perftest"]).envs(TRANSPORT).stdout(Stdio::piped());
        command
    };
    let server = tool().spawn()?;
    std::thread::sleep(Duration::from_millis(300));
    let arguments = format!("127.0.0.1 -t {name} -s {bytes} -n {count} -w 100 -f -v");
    let output = String::from_utf8(tool().args(arguments.split(' ')).output()?.stdout)?;
    server.wait_with_output()?;
    let overall = output.lines().last().and_then(|line| line.split(',').nth(3));
    Ok(overall.ok_or("ucx_perftest printed no figures; is it installed?")?.trim().parse()?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let ucx = Ucx::init(
        TRANSPORT
            .iter()
            .fold(Options::new(), |options, (name, value)| options.transport(name, value)),
    )?;
    if std::env::args().nth(1).is_some() {
        let listener = ucx.listen("127.0.0.1:0")?;
        println!("{}", listener.local_addr());
        let peer = listener.accept().await?;
        for test in TESTS.into_iter().flat_map(|test| [test; ROUNDS]) {
            exchange(&peer, false, test).await?;
        }
        return Ok(peer.receive().await.map(drop)?);
    }
    let mut server =
        Command::new(std::env::current_exe()?).arg("serve").stdout(Stdio::piped()).spawn()?;
    let address = BufReader::new(server.stdout.as_mut().ok_or("no pipe")?)
        .lines()
        .next()
        .ok_or("no address")??;
    let peer = ucx.connect(address).await?;
    println!(
        "UCX {}; microseconds a message, one way, the median of {ROUNDS} rounds",
        ucx.version()
    );
    for test in TESTS {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            times[0].push(exchange(&peer, true, test).await?);
            times[1].push(ucx_perftest(test)?);
        }
        let [ours, theirs] =
            times.map(|mut times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
        println!(
            "{} of {} bytes: ours {ours:.2}, ucx_perftest {theirs:.2}, ratio {:.2}",
            test.0,
            test.1,
            theirs / ours
        );
    }
    peer.close().await?;
    Ok(server.wait().map(drop)?)
}
