//! The store itself: a thread that admits clients, and a thread for each of those.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use allcomm_types::lock;

use super::request::{GET, SET, SET_AT_END};
use crate::door::{Door, Visitor};
use crate::frame::{self, Fields};
use crate::secret::Secret;
use crate::socket::keep_alive;

/// The pause after the process has run out of descriptors or threads. Clients that leave give those back.
const PAUSE_WHEN_FULL: Duration = Duration::from_millis(100);

/// The stack of a client's thread, of which there may be thousands.
const STACK_BYTES: usize = 128 << 10;

type Entries = Mutex<HashMap<Vec<u8>, Vec<u8>>>;

/// A store that is running. It runs until the process ends.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
}

impl Server {
    /// Starts a store at `address`, for the clients that have this `secret`.
    ///
    /// With a `link_timeout`, a client's connection ends once its host has been out of reach for that long.
    pub fn start(
        address: SocketAddr,
        secret: Secret,
        link_timeout: Option<Duration>,
    ) -> io::Result<Self> {
        let door = Door::open(address)?;
        let address = door.address();
        thread_builder().spawn(move || admit_clients(door, &secret, link_timeout))?;
        Ok(Self { address })
    }

    /// Its address, with the port that was picked.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

fn thread_builder() -> thread::Builder {
    thread::Builder::new().name("allcomm-store".into()).stack_size(STACK_BYTES)
}

fn admit_clients(mut door: Door, secret: &Secret, link_timeout: Option<Duration>) {
    let entries = Arc::<Entries>::default();
    loop {
        let outcome = match door.admit(secret) {
            Ok(Some(Visitor { stream, .. })) => {
                let session = Session { entries: entries.clone(), at_end: None };
                thread_builder().spawn(move || session.serve(&stream, link_timeout)).map(drop)
            }
            Ok(None) => {
                door.wait(Duration::MAX);
                Ok(())
            }
            Err(error) => Err(error),
        };
        if outcome.is_err() {
            thread::sleep(PAUSE_WHEN_FULL);
        }
    }
}

/// The store's side of one client's connection.
struct Session {
    entries: Arc<Entries>,
    /// The key and the value to set when the connection ends.
    at_end: Option<[Vec<u8>; 2]>,
}

impl Session {
    /// Answers requests until the connection ends, which is the error that it returns.
    fn serve(mut self, stream: &TcpStream, link_timeout: Option<Duration>) -> io::Result<()> {
        stream.set_nonblocking(false)?;
        if let Some(link_timeout) = link_timeout {
            keep_alive(stream, link_timeout)?;
        }
        loop {
            let reply = self.answer(&frame::receive(stream)?)?;
            frame::send(stream, &reply)?;
        }
    }

    fn answer(&mut self, request: &[Vec<u8>]) -> io::Result<Fields> {
        let mut entries = lock(&self.entries);
        match request {
            [word, keys @ ..] if word == GET => {
                let value_of = |key| frame::pack(entries.get(key).as_slice());
                return Ok(keys.iter().map(value_of).collect());
            }
            [word, key, value] if word == SET => {
                entries.insert(key.clone(), value.clone());
            }
            [word, key, value] if word == SET_AT_END => {
                self.at_end = Some([key.clone(), value.clone()]);
            }
            _ => return Err(frame::malformed()),
        }
        Ok(Fields::new())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some([key, value]) = self.at_end.take() {
            lock(&self.entries).insert(key, value);
        }
    }
}
