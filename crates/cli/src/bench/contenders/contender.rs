//! What every contender can do.

use allcomm::Result;

use crate::bench::arrays::Arrays;

/// A contender is one way to run a case. It is made for that case, and gets that case's arrays.
pub trait Contender {
    /// Runs the case once. The result is complete on return.
    fn call(&mut self, arrays: &mut Arrays) -> Result<()>;

    /// Tells whether [`enqueue`](Self::enqueue) returns with its work still in the arrays' stream.
    fn enqueues(&self) -> bool {
        false
    }

    /// Runs the case once, without waiting for the GPU if it can help that.
    fn enqueue(&mut self, arrays: &mut Arrays) -> Result<()> {
        self.call(arrays)
    }

    /// Tells whether it only shows what the hardware allows, and so has no result to check.
    fn is_reference(&self) -> bool {
        false
    }
}
