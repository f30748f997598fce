//! The description of a message that probes and receives give the program.

use std::fmt;

use allcomm_types::{Datatype, ElementType, Error, ErrorKind, Order, Plain};

/// A message, as a probe finds it or a receive has taken it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub(super) source: usize,
    pub(super) tag: u32,
    pub(super) len: usize,
    pub(super) element: Datatype,
    /// The memory order of the array that was sent, if that matters.
    pub(super) order: Option<Order>,
}

impl Message {
    /// The error for its loss, when a receive has taken it and the program never looks.
    #[cold]
    pub(super) fn dropped(self) -> Error {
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

    /// The tag that it was sent with.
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
