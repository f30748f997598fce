//! Lists of arrays, whose values go on from each array to the next.

use allcomm::Result;

use crate::bench::arrays::zeros;
use crate::bench::values::{Ramp, Verdict};

pub type List = Vec<Vec<f64>>;

/// Returns `count` arrays of `len` elements.
pub fn allocate(count: usize, len: usize) -> Result<List> {
    (0..count).map(|_| zeros(len)).collect()
}

pub fn write(list: &mut List, ramp: Ramp) {
    for (index, array) in list.iter_mut().enumerate() {
        ramp.skip(index * array.len()).write(array);
    }
}

pub fn check(list: &List, ramp: Ramp) -> Verdict {
    for (index, array) in list.iter().enumerate() {
        let start = index * array.len();
        ramp.skip(start).check(array, start)?;
    }
    Ok(())
}
