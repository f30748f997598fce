//! Connections that don't belong to a job are dropped without harm.
//!
//! The ports are those of the namespace that the test has made for the rank, so all of them are the job's own.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use allcomm::Op;
use allcomm_launch::{Job, STORE_PORT, host_address, own_rank};

use super::by_hand;
use crate::common::{LONG, still_works, ucx_job};

/// What a connection of UCX's begins with.
const UCX_GREETING: [u8; 8] = 0xCAFE_BABE_1234_5678_u64.to_le_bytes();

/// The ports on which something listens in this process's network namespace.
fn listening_ports() -> Vec<u16> {
    const LISTENING: &str = "0A";
    let port_in = |line: &str| {
        let [_, local, _, state, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (_, port) = local.split_once(':').filter(|_| state == LISTENING)?;
        u16::from_str_radix(port, 16).ok()
    };
    fs::read_to_string("/proc/self/net/tcp").unwrap().lines().filter_map(port_in).collect()
}

fn random_bytes(len: usize) -> Vec<u8> {
    (0..len).map(|_| fastrand::u8(..)).collect()
}

/// The strays on one host.
#[derive(Default)]
struct Strays {
    visited: BTreeSet<u16>,
    /// The connections that are left open.
    lingering: Vec<TcpStream>,
}

impl Strays {
    /// Sends each of the `payloads` to a `port` twice, and hangs up once.
    fn visit(&mut self, port: u16, payloads: &[Vec<u8>]) {
        let address = SocketAddr::from((host_address(own_rank()), port));
        self.visited.insert(port);
        for payload in payloads {
            let send = || {
                let mut stream =
                    TcpStream::connect_timeout(&address, Duration::from_millis(100)).ok()?;
                stream.set_nonblocking(true).ok()?;
                stream.write_all(payload).ok().map(|()| stream)
            };
            drop(send());
            self.lingering.extend(send());
        }
    }
}

/// Checks a `job` that has one rank on each of three hosts.
fn strays_do_no_harm(job: Job) {
    job.env("ALLCOMM_TIMEOUT", "30s").test(|| {
        let mut payloads =
            vec![Vec::new(), b"GET / HTTP/1.1\r\n\r\n".to_vec(), vec![0; 64], vec![255; 64]];
        payloads.extend([1, 56, 5000].map(random_bytes));
        let has_joined = AtomicBool::new(false);
        let mut strays = Strays::default();
        let world = thread::scope(|scope| {
            scope.spawn(|| {
                while !has_joined.load(Relaxed) {
                    for port in listening_ports() {
                        if !strays.visited.contains(&port) {
                            strays.visit(port, &payloads);
                        }
                    }
                    thread::sleep(Duration::from_millis(1));
                }
            });
            // The others listen for the last rank meanwhile.
            if own_rank() == 2 {
                thread::sleep(Duration::from_millis(500));
            }
            let world = allcomm::init();
            has_joined.store(true, Relaxed);
            world.unwrap()
        });
        if world.rank() == 0 {
            assert!(strays.visited.contains(&STORE_PORT) && strays.visited.len() > 1);
        }
        still_works(&world);

        payloads
            .extend([3, 50, 5000].map(|len| [UCX_GREETING.to_vec(), random_bytes(len)].concat()));
        let ports = listening_ports();
        assert!(!ports.is_empty(), "UCX has a port");
        for port in ports {
            strays.visit(port, &payloads);
        }
        for _ in 0..10 {
            let mut values = vec![1; LONG];
            world.all_reduce_in_place(&mut values, Op::Sum).unwrap();
            assert!(values == vec![3; LONG]);
            thread::sleep(Duration::from_millis(20));
        }
        still_works(&allcomm::init().unwrap());
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn idle_hosts_drop_strays_at_every_port_during_the_start_and_after() {
    strays_do_no_harm(ucx_job(&[0, 1, 2]).mostly_idle());
    strays_do_no_harm(by_hand(&[0, 1, 2]));
}
