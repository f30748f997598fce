//! The TCP ports on which a worker listens.
//!
//! UCX drops a connection there that doesn't begin with its magic number, but trusts any that does. It has no setting to
//! stop listening, and doesn't say which its sockets are. So we note the listening sockets that appear while a worker is
//! made, and once its peers have connected we have UCX stop watching those. A stranger's connection is then never read.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Mutex;

use allcomm_types::lock;

use crate::library::ucp;
use crate::sockets::{Listing, Socket};

/// This is held while a worker is made, sealed or destroyed, so that none is given another's sockets.
static TURN: Mutex<()> = Mutex::new(());

/// The listening sockets of one worker.
#[derive(Debug)]
pub(crate) struct Ports(Vec<Socket>);

impl Ports {
    /// Runs `make_worker`, and notes the sockets on which it has begun to listen.
    pub fn opened_by<T>(make_worker: impl FnOnce() -> T) -> io::Result<(T, Self)> {
        let _turn = lock(&TURN);
        let before = listening_sockets(Listing::open()?);
        // The folder is opened now and read later, since the worker may take the last free descriptor.
        let listing = Listing::open()?;
        let made = make_worker();
        Ok((made, Self(listening_sockets(listing).difference(&before).copied().collect())))
    }

    /// Runs `destroy_worker`.
    pub fn closed_by(destroy_worker: impl FnOnce()) {
        let _turn = lock(&TURN);
        destroy_worker();
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.0.iter().map(|socket| socket.local)
    }

    /// Has UCX accept no more connections.
    pub fn ignore_newcomers(&self) {
        const NO_EVENTS: u8 = 0;
        let _turn = lock(&TURN);
        for socket in self.0.iter().filter(|socket| socket.is_open()) {
            // SAFETY: any number may be passed. One that another thread has opened meanwhile is unknown to UCX, which
            // then returns an error and does nothing.
            unsafe { ucp().ucs_async_modify_handler(socket.descriptor, NO_EVENTS) };
        }
    }
}

fn listening_sockets(listing: Listing) -> BTreeSet<Socket> {
    listing.sockets().filter(Socket::is_listening).collect()
}
