//! Sums and dot products of `f64` with no rounding until the end.
//!
//! Terms go into an [`Accumulator`], a fixed-point number wide enough for any of them. Adding each
//! on its own is slow, so a block of terms takes the first of these ways that suits it:
//!
//! 1. `split` sums it in vector registers, if its magnitudes are not too far apart.
//! 2. `bins` sums it by exponent, if the input is long enough to pay for a table.
//! 3. The accumulator takes it term by term.
//!
//! All three are exact, so the result can't depend on the choice, the threads or the CPU.

mod accumulator;
mod adder;
mod bins;
mod blocks;
mod split;
mod terms;
#[cfg(test)]
mod tests;

pub use accumulator::Accumulator;
pub use adder::Adder;
pub use terms::Terms;
