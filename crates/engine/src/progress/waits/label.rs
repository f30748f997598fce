//! The name of a message's operation or of a halo's exchange, as its errors begin.

use std::fmt;

use crate::progress::leaving::peers::Waiting;

/// Which way an operation's data goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    /// To the peer, as in a send.
    Out,
    /// From the peer, as in a receive or a probe.
    In,
    /// Both ways, as in a halo's exchange. All ranks take part in that in the end, so those that aren't waiting are to blame.
    Exchange,
}

/// An operation, which displays as `receive from rank 2 (tag 5)`.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    /// The name of the program's call. It is only ever printed.
    pub verb: &'static str,
    pub flow: Flow,
    /// The rank that is awaited, or `None` for any.
    pub peer: Option<usize>,
    pub tag: Option<u32>,
}

impl Label {
    /// How a rank that waits for this operation answers a liveness probe.
    #[inline]
    pub(super) fn waiting(&self) -> Waiting {
        match self.flow {
            Flow::Exchange => Waiting::InCollective,
            Flow::Out | Flow::In => Waiting::ForMessage,
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let preposition = match self.flow {
            Flow::Out => "to",
            Flow::In => "from",
            Flow::Exchange => "with",
        };
        f.write_str(self.verb)?;
        match self.peer {
            Some(peer) => write!(f, " {preposition} rank {peer}")?,
            None if self.flow == Flow::Exchange => {}
            None => write!(f, " {preposition} any rank")?,
        }
        if let Some(tag) = self.tag {
            write!(f, " (tag {tag})")?;
        }
        Ok(())
    }
}
