//! Refusing a collective that is made from inside another on the same communicator.
//!
//! A reduction's closure and a value's `Deserialize` are the program's code, and run while their call has the engine. A
//! collective from there would wait for that very call, with no deadline.

use std::cell::Cell;

use allcomm_types::{Error, Result};

use crate::progress::member::Member;

thread_local! {
    /// The id of the member in whose call this thread is, if that call may run the program's code.
    static INSIDE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// While this lasts, the thread is inside a call that may run the program's code.
pub(super) struct InsideCall {
    outer: Option<usize>,
}

impl InsideCall {
    pub fn of(member: &Member) -> Self {
        Self { outer: INSIDE.replace(Some(member.id())) }
    }
}

impl Drop for InsideCall {
    fn drop(&mut self) {
        INSIDE.set(self.outer);
    }
}

pub(super) fn is_inside_call_of(member: &Member) -> bool {
    INSIDE.get() == Some(member.id())
}

/// Fails if this thread is inside a call of `member`'s. Only a call that would have to wait for the engine asks.
#[cold]
pub(super) fn refuse_reentry(member: &Member) -> Result<()> {
    if is_inside_call_of(member) {
        return Err(Error::invalid(
            "a collective was called from inside another on the same communicator, by its operator or by a value's \
             deserializer; make that call before or after",
        ));
    }
    Ok(())
}
