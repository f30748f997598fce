//! What the tests share.

use allcomm_engine::raw::{Arguments, Collective, Communicator, Place, Raw};
use allcomm_types::{Op, Plain, Result};

/// Describes `values` to the engine. The caller keeps them alive for as long as that is used.
pub fn raw<T>(values: &mut [T]) -> Raw<'static> {
    Raw::flat(values.as_mut_ptr(), values.len(), Place::Host)
}

/// Sums `values` over the ranks, in place.
pub fn sum<T: Plain>(world: &Communicator, values: &mut [T]) -> Result<()> {
    let arguments = Arguments::new::<T>(Collective::AllReduce, None, raw(values)).op(Op::Sum);
    // SAFETY: the call needs the only access to the array until it returns, which the borrow gives.
    unsafe { world.collective(arguments) }
}
