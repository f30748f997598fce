//! The input of an exact sum.

/// What is summed.
#[derive(Clone, Copy, Debug)]
pub enum Terms<'a> {
    /// These values.
    Values(&'a [f64]),
    /// The products of two equally long slices, element by element.
    Products(&'a [f64], &'a [f64]),
}

impl Terms<'_> {
    pub(super) fn len(self) -> usize {
        let (Self::Values(x) | Self::Products(x, _)) = self;
        x.len()
    }

    pub(super) fn split_at(self, middle: usize) -> (Self, Self) {
        match self {
            Self::Values(x) => (Self::Values(&x[..middle]), Self::Values(&x[middle..])),
            Self::Products(x, y) => (
                Self::Products(&x[..middle], &y[..middle]),
                Self::Products(&x[middle..], &y[middle..]),
            ),
        }
    }
}
