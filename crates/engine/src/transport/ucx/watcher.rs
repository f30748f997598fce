//! The thread that watches a rank's lifelines, and serves UCX while the program is busy with other things.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use allcomm_types::{Error, Result};
use rustc_hash::FxHashSet;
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
    /// The kernel's probes are paused, since another lifeline to the same host has them.
    is_paused: bool,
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
            let is_paused = lifeline.pause_probes();
            watched.push(Watched { rank, lifeline, broken_since: None, is_paused });
        }
    }
    // Closing the network cuts every lifeline.
    while !watched.is_empty() {
        probe_each_host_once(&mut watched);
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
                peer.lose(network, &error);
                return false;
            }
            peer.check_ucx(network);
            true
        });
    }
}

/// Has the kernel probe each host on one lifeline. On all, a node of 128 ranks would send each other node 16,000 probes a second.
fn probe_each_host_once(watched: &mut [Watched]) {
    let mut hosts = FxHashSet::default();
    for peer in watched {
        if hosts.insert(peer.lifeline.host()) && peer.is_paused {
            peer.lifeline.resume_probes();
            peer.is_paused = false;
        }
    }
}

impl Watched<'_> {
    /// Gives the rank up, whose lifeline has ended in that `error`. If its host is out of reach, so are all ranks there.
    fn lose(&self, network: &UcxNetwork, error: &io::Error) {
        if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) {
            return network.lose(self.rank, None);
        }
        let route = self.lifeline.route();
        let reason =
            format!("its host has not answered {route} within ALLCOMM_LINK_TIMEOUT: {error}");
        for (rank, lifeline) in network.lifelines.iter().enumerate() {
            if lifeline.as_ref().is_some_and(|lifeline| lifeline.host() == self.lifeline.host()) {
                network.lose(rank, Some(reason.clone()));
            }
        }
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
