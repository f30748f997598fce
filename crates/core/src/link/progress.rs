//! The links that have non-blocking messages under way, or that this rank has left and so must
//! empty. A wait on any communicator keeps them all
//! moving, since the awaited rank may first be waiting for one of them.

use std::sync::{Arc, Mutex, Weak};

use super::{Link, Mailbox, lock};

static BUSY: Mutex<Vec<Weak<Link>>> = Mutex::new(Vec::new());

/// Lists `link`, whose `mailbox` this is, until it is found idle.
#[inline]
pub(crate) fn enlist(link: &Arc<Link>, mailbox: &mut Mailbox) {
    if !std::mem::replace(&mut mailbox.is_enlisted, true) {
        lock(&BUSY).push(Arc::downgrade(link));
    }
}

/// Polls every listed link that no thread has locked, and so might be polling. Needs a thread that
/// may call MPI.
pub(crate) fn drive() {
    let Ok(mut busy) = BUSY.try_lock() else { return };
    busy.retain(|link| {
        let Some(link) = link.upgrade() else { return false };
        let Ok(mut mailbox) = link.mailbox.try_lock() else { return true };
        // Whoever waits on that link meets the error too.
        let _ = mailbox.poll(&link.comm, false);
        mailbox.is_enlisted = mailbox.needs_polling();
        mailbox.is_enlisted
    });
}
