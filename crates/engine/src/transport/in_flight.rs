//! Transfers together with the memory that they use, so that a wait for them can be given up safely.

use allcomm_types::Result;

use super::interface::Transfer;

/// Up to two transfers, and their memory. If it is dropped while MPI may still hold the memory, that is kept aside.
#[derive(Debug)]
pub(crate) struct InFlight<T: Send + 'static> {
    transfers: [Option<Transfer>; 2],
    memory: Option<T>,
}

impl<T: Send + 'static> InFlight<T> {
    /// Takes `memory` whose bytes stay where they are when it is moved, as a `Vec`'s or a `Box`'s do.
    #[inline]
    pub fn new(memory: T) -> Self {
        Self { transfers: [None, None], memory: Some(memory) }
    }

    /// The memory, of which the caller may touch the parts that no transfer is using.
    #[inline]
    pub fn memory(&mut self) -> &mut T {
        self.memory.as_mut().expect("the memory is there until the end")
    }

    /// Adds one of at most two transfers.
    #[inline]
    pub fn add(&mut self, transfer: Transfer) {
        let free = self.transfers.iter_mut().find(|slot| slot.is_none());
        *free.expect("there are at most two transfers") = Some(transfer);
    }

    /// Tests the transfers in the order added, and returns the index of the first that is not complete.
    #[inline]
    pub fn first_unfinished(&mut self) -> Result<Option<usize>> {
        for (index, slot) in self.transfers.iter_mut().enumerate() {
            if let Some(transfer) = slot {
                if !transfer.test()? {
                    return Ok(Some(index));
                }
                *slot = None;
            }
        }
        Ok(None)
    }

    /// Gives the memory back. Each transfer must be complete, or else a short receive, which is cancelled.
    #[inline]
    pub fn into_memory(mut self) -> T {
        for slot in &mut self.transfers {
            if let Some(transfer) = slot {
                transfer.cancel();
                *slot = None;
            }
        }
        self.memory.take().expect("the memory is there until the end")
    }
}

impl<T: Send + 'static> Drop for InFlight<T> {
    fn drop(&mut self) {
        let mut unfinished = self.transfers.iter().flatten();
        if let Some(holder) = unfinished.find(|transfer| !transfer.withdraws_on_drop()) {
            holder.keep_aside(Box::new(self.memory.take()));
        }
    }
}
