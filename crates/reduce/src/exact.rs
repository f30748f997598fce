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
mod bins;
mod blocks;
mod split;

use std::sync::OnceLock;

use rayon_core::{ThreadPool, ThreadPoolBuilder};

pub use accumulator::Accumulator;

use crate::Isa;

/// The fewest terms that are given a thread: tens of microseconds of work, as long as waking it.
const MIN_SHARE: usize = 1 << 17;

/// What is summed.
#[derive(Clone, Copy, Debug)]
pub enum Terms<'a> {
    /// These values.
    Values(&'a [f64]),
    /// The products of two equally long slices, element by element.
    Products(&'a [f64], &'a [f64]),
}

impl Terms<'_> {
    fn len(self) -> usize {
        let (Self::Values(x) | Self::Products(x, _)) = self;
        x.len()
    }

    fn split_at(self, middle: usize) -> (Self, Self) {
        match self {
            Self::Values(x) => (Self::Values(&x[..middle]), Self::Values(&x[middle..])),
            Self::Products(x, y) => (
                Self::Products(&x[..middle], &y[..middle]),
                Self::Products(&x[middle..], &y[middle..]),
            ),
        }
    }
}

/// Adds terms to an accumulator, on threads of its own if there are many.
#[derive(Debug)]
pub struct Adder {
    cores: usize,
    /// Not rayon's global pool, which belongs to the program and may be sized for the whole node.
    /// `None` if the system refused the threads, which costs only time.
    pool: OnceLock<Option<ThreadPool>>,
}

impl Adder {
    /// One that may use `cores` cores. It starts no thread until a long input comes.
    pub fn new(cores: usize) -> Self {
        Self { cores, pool: OnceLock::new() }
    }

    /// The threads that it shares `len` terms between.
    pub fn threads(&self, len: usize) -> usize {
        self.cores.min(len / MIN_SHARE).max(1)
    }

    /// Adds `terms` to `total`.
    ///
    /// # Panics
    /// If the factors of products differ in length.
    pub fn add(&self, total: &mut Accumulator, terms: Terms) {
        if let Terms::Products(x, y) = terms {
            assert_eq!(x.len(), y.len(), "the factors differ in length");
        }
        let threads = self.threads(terms.len());
        match (threads > 1).then(|| self.pool()).flatten() {
            Some(pool) => pool.install(|| share(total, terms, threads)),
            None => blocks::add(Isa::best(), total, terms),
        }
    }

    fn pool(&self) -> Option<&ThreadPool> {
        let named = || ThreadPoolBuilder::new().thread_name(|at| format!("allcomm-sum-{at}"));
        self.pool.get_or_init(|| named().num_threads(self.cores).build().ok()).as_ref()
    }
}

fn share(total: &mut Accumulator, terms: Terms, threads: usize) {
    if threads == 1 {
        return blocks::add(Isa::best(), total, terms);
    }
    let (half, mut rest) = (threads / 2, Accumulator::default());
    let (left, right) = terms.split_at(terms.len() / threads * half);
    rayon_core::join(|| share(total, left, half), || share(&mut rest, right, threads - half));
    total.merge(&rest);
}

#[cfg(test)]
mod tests;
