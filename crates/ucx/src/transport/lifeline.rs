//! The TCP connection on which two ends have met, and which then tells each that the other is gone.
//!
//! UCX doesn't report that the peer has closed an endpoint that was made from an address, and a forked child's copies of its
//! sockets hide a death. So an end that stops using UCX sends a *farewell* here, which is an empty frame. If it dies, or its
//! host is out of reach, the kernel closes the connection.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use allcomm_net::NotInherited;
use allcomm_net::frame::{self, Fields, Reader};
use allcomm_types::{Error, ErrorKind, Result};

use crate::sys::sleep::Sleep;

/// The least time between two looks. Each is a system call, which a future that polls for a message must not pay every time.
const LOOK_PERIOD: Duration = Duration::from_millis(1);

/// How long a dead peer's last messages get to arrive, since they travel on another connection.
const DRAIN: Duration = Duration::from_millis(100);

pub(crate) struct Lifeline {
    stream: NotInherited<TcpStream>,
    reader: Reader,
    next_look: Instant,
    /// Why the connection has ended, which is reported from the next look on.
    loss: Option<Error>,
}

fn peer_is_gone(error: io::Error) -> Error {
    let why = match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
            "its process has ended, or has given up the connection".into()
        }
        _ => format!("its host has been out of reach for ALLCOMM_LINK_TIMEOUT ({error})"),
    };
    Error::new(ErrorKind::PeerLeft, format!("the peer is gone: {why}"))
}

impl Lifeline {
    pub fn new(stream: NotInherited<TcpStream>) -> Self {
        Self { stream, reader: Reader::default(), next_look: Instant::now(), loss: None }
    }

    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// Returns the peer's next frame, if it has come.
    pub fn read(&mut self) -> io::Result<Option<Fields>> {
        self.reader.read(&self.stream)
    }

    /// Fails once the peer is gone. Call it only when UCX has nothing more to take in.
    pub fn check(&mut self) -> Result<()> {
        let now = Instant::now();
        if now < self.next_look {
            return Ok(());
        }
        if let Some(loss) = &self.loss {
            return Err(loss.clone());
        }
        match self.read() {
            Ok(None) => self.next_look = now + LOOK_PERIOD,
            Ok(Some(_farewell)) => {
                return Err(Error::new(ErrorKind::PeerLeft, "the peer has ended the connection"));
            }
            Err(error) => {
                self.loss = Some(peer_is_gone(error));
                self.next_look = now + DRAIN;
            }
        }
        Ok(())
    }

    pub fn say_farewell(&self) {
        // This fails only if the peer is gone already.
        let _ = frame::send(&self.stream, &Fields::new());
    }

    pub fn plan_sleep(&self, sleep: &mut Sleep) {
        match self.loss {
            Some(_) => sleep.at_most(self.next_look.saturating_duration_since(Instant::now())),
            None => sleep.watch(self.stream.as_fd()),
        }
    }
}
