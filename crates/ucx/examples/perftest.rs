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

/// One of `ucx_perftest`'s tests.
#[derive(Clone, Copy)]
struct Test {
    /// The tool's name for it.
    name: &'static str,
    bytes: usize,
    messages: u64,
    /// The server answers each message. Otherwise it answers only the last.
    is_ping_pong: bool,
}

const TESTS: [Test; 2] = [
    Test { name: "tag_lat", bytes: 8, messages: 20_000, is_ping_pong: true },
    Test { name: "tag_bw", bytes: 1 << 20, messages: 1000, is_ping_pong: false },
];

#[derive(Clone, Copy)]
enum Role {
    Client,
    Server,
}

/// Sends `frames` with `number` at both ends, and gives them back.
async fn send(peer: &Endpoint, mut frames: Vec<Frame>, number: u64) -> Result<Vec<Frame>> {
    let words = frames[0].as_mut_slice()?;
    words[0] = number;
    words[words.len() - 1] = number;
    Ok(peer.send(frames).await?)
}

/// Receives into `frames`, checks that `number` is at both ends, and gives them back.
async fn receive(peer: &Endpoint, mut frames: Vec<Frame>, number: u64) -> Result<Vec<Frame>> {
    frames[0].as_mut_slice()?[0] = u64::MAX;
    let frames = peer.receive_into(frames).await?.ok_or("the peer has closed")?;
    let words: &[u64] = frames[0].as_slice()?;
    assert_eq!([words[0], words[words.len() - 1]], [number; 2]);
    Ok(frames)
}

/// Plays one `role` in a test. Returns the microseconds for a message to go one way.
async fn time_ours(peer: &Endpoint, role: Role, test: Test) -> Result<f64> {
    let mut frames = vec![Frame::from(vec![0u64; test.bytes / size_of::<u64>()])];
    let start = Instant::now();
    for number in 0..test.messages {
        frames = match role {
            Role::Client => send(peer, frames, number).await?,
            Role::Server => receive(peer, frames, number).await?,
        };
        if test.is_ping_pong || number == test.messages - 1 {
            frames = match role {
                Role::Client => receive(peer, frames, number).await?,
                Role::Server => send(peer, frames, number).await?,
            };
        }
    }
    let trips = if test.is_ping_pong { 2 * test.messages } else { test.messages };
    Ok(start.elapsed().as_secs_f64() * 1e6 / trips as f64)
}

/// Runs the tool's two sides. Returns the microseconds for a message to go one way.
fn time_ucx_perftest(test: Test) -> Result<f64> {
    /// The tool prints the overall latency in this column.
    const OVERALL_COLUMN: usize = 3;

    let tool = || {
        let mut command = Command::new("timeout");
        command.args(["60", "ucx_perftest"]).envs(TRANSPORT).stdout(Stdio::piped());
        command
    };
    let server = tool().spawn()?;
    // The server needs a moment to open its port.
    std::thread::sleep(Duration::from_millis(300));
    let Test { name, bytes, messages, .. } = test;
    let arguments = format!("127.0.0.1 -t {name} -s {bytes} -n {messages} -w 100 -f -v");
    let output = String::from_utf8(tool().args(arguments.split(' ')).output()?.stdout)?;
    server.wait_with_output()?;
    let overall = output.lines().last().and_then(|line| line.split(',').nth(OVERALL_COLUMN));
    Ok(overall.ok_or("ucx_perftest printed no figures; is it installed?")?.trim().parse()?)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// Prints its address, and answers one client until that closes.
async fn serve(ucx: &Ucx) -> Result {
    let listener = ucx.listen("127.0.0.1:0")?;
    println!("{}", listener.local_addr());
    let peer = listener.accept().await?;
    for test in TESTS {
        for _ in 0..ROUNDS {
            time_ours(&peer, Role::Server, test).await?;
        }
    }
    peer.receive().await?;
    Ok(())
}

/// Starts this program again as the server, and prints the times.
async fn compare(ucx: &Ucx) -> Result {
    let mut server =
        Command::new(std::env::current_exe()?).arg("serve").stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(server.stdout.as_mut().ok_or("no pipe")?).lines();
    let address = output.next().ok_or("no address")??;
    let peer = ucx.connect(address).await?;
    let version = ucx.version();
    println!("UCX {version}; microseconds a message, one way, the median of {ROUNDS} rounds");
    for test in TESTS {
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for _ in 0..ROUNDS {
            ours.push(time_ours(&peer, Role::Client, test).await?);
            theirs.push(time_ucx_perftest(test)?);
        }
        let ours = median(ours);
        let theirs = median(theirs);
        let ratio = theirs / ours;
        let Test { name, bytes, .. } = test;
        println!(
            "{name} of {bytes} bytes: ours {ours:.2}, ucx_perftest {theirs:.2}, ratio {ratio:.2}"
        );
    }
    peer.close().await?;
    server.wait()?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let mut options = Options::new();
    for (name, value) in TRANSPORT {
        options = options.transport(name, value);
    }
    let ucx = Ucx::init(options)?;
    let is_server = std::env::args().nth(1).is_some();
    if is_server { serve(&ucx).await } else { compare(&ucx).await }
}
