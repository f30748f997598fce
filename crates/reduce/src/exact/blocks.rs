//! One thread's pass over its terms: cuts them into blocks, and picks a way to add each.

use std::iter::zip;

use super::accumulator::Accumulator;
use super::bins::Bins;
use super::split::{self, BLOCK, Extent};
use super::terms::Terms;
use crate::isa::Isa;
#[cfg(target_arch = "x86_64")]
use crate::isa::Level;

/// From here up, a product's 106 bits all lie in the normal range: 2^-916.
const MIN_PRODUCT: f64 = f64::MIN_POSITIVE * (1u128 << 106) as f64;

/// Adds `terms` to `total`, and leaves no carry pending.
pub(super) fn add(isa: Isa, total: &mut Accumulator, mut terms: Terms) {
    /// # Safety
    /// The CPU has AVX2 and FMA.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn avx2(total: &mut Accumulator, terms: Terms) {
        pass::<true>(total, terms);
    }
    /// # Safety
    /// The CPU has these parts of AVX-512.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
    fn avx512(total: &mut Accumulator, terms: Terms) {
        pass::<true>(total, terms);
    }
    while terms.len() > 0 {
        // A term takes two additions at most.
        let (now, later) = terms.split_at(terms.len().min(Accumulator::ROOM / 2));
        match isa.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: an `Isa` exists only for a level that this CPU has.
            Level::Avx512 => unsafe { avx512(total, now) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: an `Isa` of this level exists only if the CPU has AVX2, and FMA was just detected.
            Level::Avx2 if is_x86_feature_detected!("fma") => unsafe { avx2(total, now) },
            _ => pass::<{ cfg!(any(target_arch = "aarch64", target_feature = "fma")) }>(total, now),
        }
        total.carry();
        terms = later;
    }
}

/// Adds `terms`, which are few enough to need no carry. `FMA` says whether `mul_add` is an instruction; as a library call it would gain nothing.
#[inline(always)]
fn pass<const FMA: bool>(total: &mut Accumulator, terms: Terms) {
    let minus_zero = |value: f64| value.to_bits() == (-0.0f64).to_bits();
    let mut pass = Pass { total, bins: &mut None, is_long: terms.len() >= Bins::MIN_TERMS };
    match terms {
        Terms::Values(values) => {
            pass.total.note_zeros(values.iter().all(|&value| minus_zero(value)));
            for block in values.chunks(BLOCK) {
                pass.add_values(block);
            }
        }
        Terms::Products(x, y) => {
            let exact_minus_zero = |(&x, &y)| (x == 0.0 || y == 0.0) && minus_zero(x * y);
            pass.total.note_zeros(zip(x, y).all(exact_minus_zero));
            let mut parts = [[0.0; BLOCK]; 2];
            for (x, y) in zip(x.chunks(BLOCK), y.chunks(BLOCK)) {
                let [products, errors] = &mut parts;
                if FMA && multiply(x, y, products, errors) {
                    for part in &parts {
                        pass.add_values(&part[..x.len()]);
                    }
                } else {
                    for (&x, &y) in zip(x, y) {
                        pass.total.add_product(x, y);
                    }
                }
            }
        }
    }
    if let Some(bins) = pass.bins {
        bins.drain_into(pass.total);
    }
}

/// The state of a [`pass`].
struct Pass<'a> {
    total: &'a mut Accumulator,
    /// The bins are made only when a block needs them.
    bins: &'a mut Option<Bins>,
    /// Whether there are enough terms to pay for the bins.
    is_long: bool,
}

impl Pass<'_> {
    #[inline(always)]
    fn add_values(&mut self, block: &[f64]) {
        let Some(extent) = Extent::of(block) else { return };
        if split::add(self.total, block, extent) {
            return;
        }
        if self.is_long && extent.is_finite() {
            return self.bins.get_or_insert_with(Bins::new).add(self.total, block);
        }
        for &value in block {
            self.total.add_value(value);
        }
    }
}

/// Writes each product as a rounded one and its error. Returns whether those add up to it, which
/// they do unless it is near the ends of the range.
#[inline(always)]
fn multiply(x: &[f64], y: &[f64], products: &mut [f64; BLOCK], errors: &mut [f64; BLOCK]) -> bool {
    let mut inexact = 0;
    for ((&x, &y), (product, error)) in zip(zip(x, y), zip(products, errors)) {
        *product = x * y;
        *error = x.mul_add(y, -*product);
        let large_enough = (product.abs() >= MIN_PRODUCT) | (x == 0.0) | (y == 0.0);
        inexact |= u64::from(!(large_enough & product.is_finite()));
    }
    inexact == 0
}
