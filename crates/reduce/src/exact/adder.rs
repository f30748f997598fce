//! Shares a long sum between threads.

use std::sync::OnceLock;

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::accumulator::Accumulator;
use super::blocks;
use super::terms::Terms;
use crate::isa::Isa;

/// The fewest terms that are given a thread: tens of microseconds of work, as long as waking it.
pub(super) const MIN_SHARE: usize = 1 << 17;

/// Adds terms to an accumulator, on threads of its own if there are many.
#[derive(Debug)]
pub struct Adder {
    cores: usize,
    /// Our own threads, since rayon's global pool belongs to the program and may be sized for the whole node.
    /// It is `None` if the system refused the threads, which costs only time.
    pub(super) pool: OnceLock<Option<ThreadPool>>,
}

impl Adder {
    /// Makes an adder that may use `cores` cores. It starts no thread until a long input comes.
    pub fn new(cores: usize) -> Self {
        Self { cores, pool: OnceLock::new() }
    }

    /// The number of threads that it shares `len` terms between.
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
        if threads > 1
            && let Some(pool) = self.pool()
        {
            pool.install(|| share(total, terms, threads));
        } else {
            blocks::add(Isa::best(), total, terms);
        }
    }

    fn pool(&self) -> Option<&ThreadPool> {
        let named = || ThreadPoolBuilder::new().thread_name(|at| format!("allcomm-sum-{at}"));
        self.pool.get_or_init(|| named().num_threads(self.cores).build().ok()).as_ref()
    }
}

/// Adds `terms` to `total` on so many `threads` of the current pool.
fn share(total: &mut Accumulator, terms: Terms, threads: usize) {
    if threads == 1 {
        return blocks::add(Isa::best(), total, terms);
    }
    let half = threads / 2;
    let mut rest = Accumulator::default();
    let (left, right) = terms.split_at(terms.len() / threads * half);
    rayon_core::join(|| share(total, left, half), || share(&mut rest, right, threads - half));
    total.merge(&rest);
}
