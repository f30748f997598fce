//! The thread that watches a rank's lifelines, and serves UCX while the program is busy with other things.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use allcomm_types::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::lifeline::Lifeline;
use super::network::UcxNetwork;
use crate::sys::exit::run_own_thread;

/// How often UCX is served if nobody rings. It may have the end of a send left to write.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// UCX's connection breaks too when a process ends. It is blamed only if the lifeline has outlasted it by this long.
const LIFELINE_LAG: Duration = Duration::from_secs(1);

/// A rank that has not been lost.
struct Watched<'a> {
    rank: usize,
    lifeline: &'a Lifeline,
    /// When UCX's connection to it was first seen to be broken.
    broken_since: Option<Instant>,
}

/// Starts the thread, which ends when the network is closed.
pub(crate) fn start(network: Arc<UcxNetwork>) -> Result<()> {
    let builder = thread::Builder::new().name("allcomm-ucx".into());
    let spawned = builder.spawn(move || run_own_thread(|| watch(&network)));
    spawned.map(drop).map_err(|error| Error::io("starting a thread", error))
}

fn watch(network: &UcxNetwork) {
    let mut watched = Vec::new();
    for (rank, lifeline) in network.lifelines.iter().enumerate() {
        if let Some(lifeline) = lifeline {
            watched.push(Watched { rank, lifeline, broken_since: None });
        }
    }
    // Closing the network cuts every lifeline.
    while !watched.is_empty() {
        let mut sockets =
            Vec::from_iter(watched.iter().map(|peer| PollFd::new(peer.lifeline, PollFlags::IN)));
        // A poll that a signal has interrupted leaves no events, so its error needs no handling.
        let _ = poll(&mut sockets, Some(&TICK));
        let events = Vec::from_iter(sockets.iter().map(PollFd::revents));
        network.serve();
        let mut events = events.into_iter();
        watched.retain_mut(|peer| {
            let is_quiet = events.next().is_some_and(|events| events.is_empty());
            if !is_quiet && let Err(error) = peer.lifeline.drain() {
                network.lose(peer.rank, peer.explain(&error));
                return false;
            }
            peer.check_ucx(network);
            true
        });
    }
}

impl Watched<'_> {
    /// Why the lifeline has ended in that `error`, unless the rank's process has.
    fn explain(&self, error: &io::Error) -> Option<String> {
        if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) {
            return None;
        }
        let route = self.lifeline.route();
        Some(format!("its host has not answered {route} within ALLCOMM_LINK_TIMEOUT: {error}"))
    }

    /// Gives the rank up if it lives, and yet UCX can't reach it, as when only the RDMA link is down.
    fn check_ucx(&mut self, network: &UcxNetwork) {
        let outcome = network.session().as_ref().map(|session| session.check_peer(self.rank));
        if let Some(Err(error)) = outcome
            && self.broken_since.get_or_insert_with(Instant::now).elapsed() > LIFELINE_LAG
        {
            network.lose(self.rank, Some(error.to_string()));
        }
    }
}
