//! What messages are matched by.

/// The other rank and the tag of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub peer: u32,
    pub tag: u32,
}

impl Key {
    /// The patterns that take it.
    #[inline]
    pub fn patterns(self) -> [MatchPattern; 4] {
        let peer = Some(self.peer as usize);
        let tag = Some(self.tag);
        [
            MatchPattern { peer, tag },
            MatchPattern { peer, tag: None },
            MatchPattern { peer: None, tag },
            MatchPattern::ANY,
        ]
    }
}

/// The messages that a receive or a probe takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MatchPattern {
    /// Their sender, or `None` for any.
    pub peer: Option<usize>,
    /// Their tag, or `None` for any.
    pub tag: Option<u32>,
}

impl MatchPattern {
    pub(super) const ANY: Self = Self { peer: None, tag: None };

    /// The one key that it takes, unless it has a wildcard.
    #[inline]
    pub(super) fn exact(self) -> Option<Key> {
        Some(Key { peer: self.peer? as u32, tag: self.tag? })
    }

    #[inline]
    pub(super) fn takes(self, key: Key) -> bool {
        self.peer.is_none_or(|peer| peer == key.peer as usize)
            && self.tag.is_none_or(|tag| tag == key.tag)
    }
}
