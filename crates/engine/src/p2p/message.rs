//! What the first packet of a message says about it.

use std::fmt;

use allcomm_types::{Datatype, ElementType, Error, ErrorKind, Order, Plain, Signature};

use super::wire::OTHER;
use crate::transport::packet::Packet;

/// A message, as a probe finds it or a receive has taken it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    source: usize,
    tag: u32,
    len: usize,
    pub(super) element: Datatype,
    pub(super) order: Option<Order>,
}

impl Message {
    #[inline]
    pub(super) fn of(Packet { envelope, body }: Packet) -> Self {
        let detail = usize::from(envelope.detail);
        let signature =
            || bytemuck::pod_read_unaligned(&body[body.len() - size_of::<Signature>()..]);
        Self {
            source: envelope.from as usize,
            tag: envelope.tag,
            len: envelope.number as usize,
            element: match envelope.detail & 63 {
                OTHER => Datatype::Other(signature(), None),
                number => ElementType::ALL[usize::from(number)].into(),
            },
            order: [None, Some(Order::C), Some(Order::Fortran)][detail >> 6],
        }
    }

    /// The loss that it is when a receive has taken it, and the program never looks.
    #[cold]
    pub(crate) fn dropped(self) -> Error {
        let text = format!(
            "a receive that was dropped had taken {self}; wait for a receive, or cancel it first, \
             and call discard for a message that is of no use"
        );
        Error::new(ErrorKind::Mismatch, text)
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

    /// The type of its elements if they are numbers, and else `U8`.
    pub fn element(&self) -> ElementType {
        if let Datatype::Number(number) = self.element { number } else { ElementType::U8 }
    }

    /// Whether its elements are of type `T`.
    pub fn holds<T: Plain>(&self) -> bool {
        self.element == Datatype::of::<T>()
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source, tag, len, element, .. } = self;
        write!(f, "{len} x {element} from rank {source} with tag {tag}")
    }
}
