//! The key-value store.

use std::time::{Duration, Instant};
use std::{io, thread};

use allcomm_net::Secret;
use allcomm_net::store::{Client, Invitation, Server};

use crate::{LIMIT, LOOPBACK};

fn start() -> Invitation {
    let secret = Secret::random();
    let server = Server::start(LOOPBACK, secret.clone(), Some(LIMIT)).unwrap();
    Invitation::decode(&Invitation { address: server.address(), secret }.encode()).unwrap()
}

fn connect(invitation: &Invitation) -> io::Result<Client> {
    Client::connect(invitation, LIMIT, Some(LIMIT))
}

#[test]
fn clients_see_each_others_latest_values() {
    let invitation = start();
    let mut writer = connect(&invitation).unwrap();
    let long = vec![3; 5 << 20];
    for (key, value) in [("a", b"old".as_slice()), ("a", b"new"), ("empty", b""), ("long", &long)] {
        writer.set(key, value).unwrap();
    }
    let keys = ["a", "absent", "empty", "long"].map(String::from);
    let values = connect(&invitation).unwrap().get(&keys).unwrap();
    assert!(values == [Some(b"new".to_vec()), None, Some(Vec::new()), Some(long)]);
}

#[test]
fn a_client_can_leave_word_of_its_end() {
    let invitation = start();
    let mut watcher = connect(&invitation).unwrap();
    let mut leaver = connect(&invitation).unwrap();
    leaver.set_at_end("gone", b"yes").unwrap();
    let keys = ["gone".to_string()];
    assert_eq!(watcher.get(&keys).unwrap(), [None]);
    drop(leaver);
    let start = Instant::now();
    while watcher.get(&keys).unwrap() != [Some(b"yes".to_vec())] {
        assert!(start.elapsed() < LIMIT);
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn another_secret_is_refused() {
    let invitation = Invitation { secret: Secret::random(), ..start() };
    assert_eq!(connect(&invitation).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    assert!(Invitation::decode("/proc/1/fd/3").is_err());
}
