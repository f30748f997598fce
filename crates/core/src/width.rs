//! A number of cells that is the same along all axes, or differs by axis.

/// A number of ghosts or of cells of padding, or a factor: a `usize` for all axes, or an array with one for each.
/// The trait is sealed.
pub trait Width<const N: usize>: sealed::ByAxis<N> {}

impl<const N: usize> Width<N> for usize {}
impl<const N: usize> Width<N> for [usize; N] {}

mod sealed {
    pub trait ByAxis<const N: usize> {
        #[doc(hidden)]
        fn by_axis(self) -> [usize; N];
    }

    impl<const N: usize> ByAxis<N> for usize {
        fn by_axis(self) -> [usize; N] {
            [self; N]
        }
    }

    impl<const N: usize> ByAxis<N> for [usize; N] {
        fn by_axis(self) -> Self {
            self
        }
    }
}
