//! Who gets through a door.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_net::{Dial, Door, NotInherited, Secret, Visitor};

use crate::{LIMIT, LOOPBACK};

fn secret(token: &str) -> Secret {
    Secret::from_token(token).unwrap()
}

fn dial(address: SocketAddr, token: &str, id: u64) -> io::Result<NotInherited<TcpStream>> {
    Dial::start(address, id)?.finish(&secret(token), LIMIT)
}

/// Runs `clients` against a door with that `token`, and returns the visitors that it has admitted meanwhile.
fn admitted(token: &str, clients: impl FnOnce(SocketAddr) + Send) -> Vec<Visitor> {
    let mut door = Door::open(LOOPBACK).unwrap();
    let address = door.address();
    let mut visitors = Vec::new();
    thread::scope(|scope| {
        let clients = scope.spawn(move || clients(address));
        while !clients.is_finished() {
            visitors.extend(door.admit(&secret(token)).unwrap());
            door.wait(Duration::from_millis(5));
        }
    });
    visitors
}

fn ids(visitors: &[Visitor]) -> Vec<u64> {
    visitors.iter().map(|visitor| visitor.id).collect()
}

#[test]
fn only_the_same_token_gets_in_whatever_spaces_surround_it() {
    let visitors = admitted("sesame", |address| {
        assert_eq!(dial(address, "Sesame", 1).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
        dial(address, " sesame\n", 2).unwrap();
    });
    assert_eq!(ids(&visitors), [2]);
    assert!(Secret::from_token(" \n").is_none());
}

#[test]
fn stray_bytes_and_a_crowd_of_silent_strangers_keep_nobody_out() {
    let visitors = admitted("sesame", |address| {
        let mut random = fastrand::Rng::with_seed(1);
        for len in [0, 1, 55, 56, 57, 4096] {
            let bytes = Vec::from_iter((0..len).map(|_| random.u8(..)));
            TcpStream::connect(address).unwrap().write_all(&bytes).unwrap();
        }
        let _silent = Vec::from_iter((0..300).map(|_| TcpStream::connect(address).unwrap()));
        dial(address, "sesame", 7).unwrap();
    });
    assert_eq!(ids(&visitors), [7]);
}

#[test]
fn a_recorded_answer_is_of_no_use() {
    const CHALLENGE: usize = 24;
    const ANSWER: usize = 56;
    let visitors = admitted("sesame", |address| {
        let mut first = TcpStream::connect(address).unwrap();
        let mut challenge = [0; CHALLENGE];
        first.read_exact(&mut challenge).unwrap();

        let relay = TcpListener::bind(LOOPBACK).unwrap();
        let relay_address = relay.local_addr().unwrap();
        let client = thread::spawn(move || dial(relay_address, "sesame", 3).map(drop));
        let (mut to_client, _) = relay.accept().unwrap();
        to_client.write_all(&challenge).unwrap();
        let mut answer = [0; ANSWER];
        to_client.read_exact(&mut answer).unwrap();

        let mut second = TcpStream::connect(address).unwrap();
        second.write_all(&answer).unwrap();
        second.read_to_end(&mut Vec::new()).unwrap();

        // A server that has no secret can't pass for one by sending the client's signature back.
        to_client.write_all(&answer[ANSWER - 32..]).unwrap();
        assert_eq!(client.join().unwrap().unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    });
    assert_eq!(ids(&visitors), []);
}

#[test]
fn a_dial_says_what_is_wrong_with_the_other_end() {
    let stranger = TcpListener::bind(LOOPBACK).unwrap();
    let address = stranger.local_addr().unwrap();
    let brief = Duration::from_millis(50);
    let silence = Dial::start(address, 0).unwrap().finish(&secret("x"), brief).unwrap_err();
    assert_eq!(silence.kind(), io::ErrorKind::TimedOut);
    stranger.accept().unwrap();

    let server = thread::spawn(move || {
        stranger.accept().unwrap().0.write_all(b"220 mail.example.org is ready\r\n").unwrap();
    });
    assert_eq!(dial(address, "x", 0).unwrap_err().kind(), io::ErrorKind::InvalidData);
    server.join().unwrap();
}

#[test]
fn a_forked_child_does_not_keep_a_connection_open() {
    let mut ours = None;
    let visitors = admitted("sesame", |address| ours = Some(dial(address, "sesame", 0).unwrap()));
    // SAFETY: the child only sleeps and exits, which are async-signal-safe.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(2 * LIMIT.as_secs() as u32);
            libc::_exit(0);
        }
        child
    };
    drop(ours);
    let mut theirs: &TcpStream = &visitors[0].stream;
    theirs.set_nonblocking(false).unwrap();
    let start = Instant::now();
    let read = theirs.read(&mut [0]);
    // SAFETY: the child is ours, and has not been reaped.
    unsafe {
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
    assert_eq!(read.unwrap(), 0);
    assert!(start.elapsed() < LIMIT);
}
