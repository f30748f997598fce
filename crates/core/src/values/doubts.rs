//! What the decoder can't be sure of, and so leaves to a comparison of the decoded value with the one that was sent.

use std::any::type_name;

use super::format::{Coded, CodingError, MOST_WRAPPERS};

/// How far the decoded value may differ from the encoded one, unknown to the decoder.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    /// Each part was taken as what it is.
    #[default]
    None,
    /// Something may have been rounded, left out or filled in.
    Data,
    /// Names and types may differ too. A type has asked for another name or wrapper than was sent, or serde has set
    /// part of the value aside, as for an untagged enum.
    Types,
}

/// The doubts about one value.
#[derive(Default)]
pub struct Doubts {
    pub worst: Doubt,
    /// How many options and newtypes are open that a type has asked for, and that the sender didn't write.
    assumed_wrappers: usize,
}

impl Doubts {
    #[inline]
    pub fn note(&mut self, doubt: Doubt) {
        self.worst = self.worst.max(doubt);
    }

    /// Notes that a `T` has asked for whatever comes next.
    pub fn note_any<T>(&mut self) {
        if self.worst == Doubt::Types {
            return;
        }
        // `Content` is the private type in which serde's derive sets data aside. Its name is the only sign of that.
        let is_set_aside = type_name::<T>().contains("::content::Content");
        self.note(if is_set_aside { Doubt::Types } else { Doubt::Data });
    }

    /// Opens an option or a newtype that the sender didn't write. That reads no input, so a recursive type could ask for
    /// ever more of them, and there is a limit.
    #[cold]
    pub fn assume_wrapper(&mut self) -> Coded<()> {
        self.note(Doubt::Types);
        self.assumed_wrappers += 1;
        if self.assumed_wrappers > MOST_WRAPPERS {
            return Err(CodingError::new("it lacks the options or newtypes that are expected"));
        }
        Ok(())
    }

    pub fn close_wrapper(&mut self) {
        self.assumed_wrappers -= 1;
    }
}
