//! A rank's *busy* links: those that have messages under way, or that the rank has left.
//!
//! A wait on any communicator keeps them all moving, since the awaited rank may first be waiting for one of them.

use std::sync::{Arc, Mutex, Weak};

use allcomm_types::lock;

use super::started::Advancer;
use super::weak_list;
use crate::progress::leaving::peers::Waiting;
use crate::progress::link::{Link, LinkLock, SharedLink};

#[derive(Default)]
pub(super) struct BusyLinks(Mutex<Vec<Weak<LinkLock>>>);

impl BusyLinks {
    /// Lists a link, unless it is listed. The caller holds the lock of `shared`, which gave it the `link`.
    #[inline]
    pub fn add(&self, shared: &SharedLink, link: &mut Link) {
        if !link.is_registered {
            link.is_registered = true;
            let is_alive = |link: &Weak<_>| link.strong_count() > 0;
            weak_list::push(&mut lock(&self.0), Arc::downgrade(shared), is_alive);
        }
    }

    /// Polls the links that no other thread has, and takes the idle ones off the list. Returns whether anything happened.
    /// The watchdog hears of that only where another rank may wait for more, since it then looks often, and disturbs the rank.
    pub fn poll(&self, advancer: Advancer) -> bool {
        let Ok(mut links) = self.0.try_lock() else { return false };
        let mut has_moved = false;
        links.retain(|weak| {
            let Some(shared) = weak.upgrade() else { return false };
            let Some(mut link) = shared.try_lock() else { return true };
            // An error can be ignored here, since whoever waits on that link meets it too.
            if link.poll(Waiting::Not).unwrap_or(false) {
                has_moved |= advancer == Advancer::Wait || link.is_awaited();
            }
            link.is_registered = link.needs_polling();
            link.is_registered
        });
        has_moved
    }
}
