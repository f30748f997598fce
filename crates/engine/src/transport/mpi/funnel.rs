//! The transfers of started collectives, where only one thread may call MPI.
//!
//! Any of our threads may take such a call further. So its transfers are put on a list, and MPI's thread *serves* that list
//! whenever it tests or waits for anything in allcomm: it starts them in their order, and tests them. Other threads only read
//! how far a transfer has got, and so never block on that thread.

use std::sync::{Arc, Mutex, Weak};

use allcomm_types::{Result, lock};

use super::request::{Order, Request};
use super::runtime;
use crate::transport::interface::Pending;

/// The transfers that are not over, in the order in which they must be started.
static UNFINISHED: Mutex<Vec<Weak<Mutex<Stage>>>> = Mutex::new(Vec::new());

#[derive(Debug)]
enum Stage {
    Ordered(Order),
    Started(Request),
    Over(Result<()>),
}

/// A transfer that any thread may test. If it is dropped unfinished, its memory is kept for good.
#[derive(Debug)]
pub(super) struct FunneledTransfer(Arc<Mutex<Stage>>);

impl FunneledTransfer {
    /// # Safety
    /// The `order` is fit to [start](Request::start), now or later.
    pub unsafe fn new(order: Order) -> Self {
        let stage = Arc::new(Mutex::new(Stage::Ordered(order)));
        lock(&UNFINISHED).push(Arc::downgrade(&stage));
        Self(stage)
    }
}

impl Pending for FunneledTransfer {
    fn test(&mut self) -> Result<bool> {
        if runtime::is_attached() {
            serve();
        }
        match &*lock(&self.0) {
            Stage::Over(outcome) => outcome.clone().map(|()| true),
            Stage::Ordered(_) | Stage::Started(_) => Ok(false),
        }
    }

    fn withdraws_on_drop(&self) -> bool {
        false
    }

    fn cancel(&mut self) {
        unreachable!("only the packet channel cancels, and its transfers are not funneled")
    }
}

/// Starts and tests all funneled transfers, and returns whether any has got further. This thread may call MPI.
pub(super) fn serve() -> bool {
    let mut has_moved = false;
    lock(&UNFINISHED).retain(|weak| {
        let Some(shared) = weak.upgrade() else { return false };
        let mut stage = lock(&shared);
        has_moved |= stage.advance();
        !matches!(*stage, Stage::Over(_))
    });
    has_moved
}

impl Stage {
    /// Takes the transfer as far as it can go, and returns whether that is any further.
    fn advance(&mut self) -> bool {
        match self {
            Self::Ordered(order) => {
                // SAFETY: the maker of the transfer has promised that the order is fit to start.
                *self = match unsafe { Request::start(*order) } {
                    Ok(request) => Self::Started(request),
                    Err(error) => Self::Over(Err(error)),
                };
                self.advance();
                true
            }
            Self::Started(request) => match request.test() {
                Ok(false) => false,
                outcome => {
                    *self = Self::Over(outcome.map(drop));
                    true
                }
            },
            Self::Over(_) => false,
        }
    }
}
