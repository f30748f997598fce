//! What the first packet of a message says about it.

use std::fmt;

use allcomm_types::{ElementType, Order};

use crate::transport::packet::Envelope;

/// A message that is waiting to be received, as `probe` finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    source: usize,
    tag: u32,
    len: usize,
    element: ElementType,
    pub(super) order: Option<Order>,
}

impl Message {
    #[inline]
    pub(super) fn of(envelope: &Envelope) -> Self {
        let detail = usize::from(envelope.detail);
        Self {
            source: envelope.from as usize,
            tag: envelope.tag,
            len: envelope.number as usize,
            element: ElementType::ALL[detail & 63],
            order: [None, Some(Order::C), Some(Order::Fortran)][detail >> 6],
        }
    }

    /// The rank that sent it.
    pub fn source(&self) -> usize {
        self.source
    }

    /// Its tag.
    pub fn tag(&self) -> u32 {
        self.tag
    }

    /// The number of its elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The type of its elements.
    pub fn element(&self) -> ElementType {
        self.element
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source, tag, len, element, .. } = self;
        write!(f, "{len} x {element} from rank {source} with tag {tag}")
    }
}
