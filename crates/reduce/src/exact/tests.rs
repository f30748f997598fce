//! The exact sums against big integers, on every instruction set.

use std::iter::zip;

use fastrand::Rng;
use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{Float, ToPrimitive};

use super::accumulator::Accumulator;
use super::adder::{Adder, MIN_SHARE};
use super::blocks;
use super::terms::Terms;
use crate::isa::Isa;

const TINY: f64 = 5e-324;
const HALF_ULP: f64 = f64::EPSILON / 2.0;
const MAX: f64 = f64::MAX;
const INF: f64 = f64::INFINITY;

/// The dot product in rational arithmetic, rounded once.
fn reference(x: &[f64], y: &[f64]) -> f64 {
    const SCALE: i32 = 2200;
    let product = |(x, y): (&f64, &f64)| {
        let (x, x_unit, x_sign) = x.integer_decode();
        let (y, y_unit, y_sign) = y.integer_decode();
        (BigInt::from(x) * y * (x_sign * y_sign)) << (SCALE + i32::from(x_unit + y_unit))
    };
    BigRational::new_raw(zip(x, y).map(product).sum(), BigInt::from(1) << SCALE).to_f64().unwrap()
}

#[track_caller]
fn check(terms: Terms, expected: f64) {
    for isa in Isa::available() {
        let mut total = Accumulator::default();
        blocks::add(isa, &mut total, terms);
        let sum = total.round();
        let name = isa.name();
        let len = terms.len();
        assert!(sum.to_bits() == expected.to_bits(), "{name}, {len}: {sum:e}, not {expected:e}");
    }
}

/// Checks the rounded sum, then takes it off and checks what is left, down to the last bit.
#[track_caller]
fn check_every_bit(mut x: Vec<f64>, y: Option<Vec<f64>>) {
    let products = y.is_some();
    let mut y = y.unwrap_or_else(|| vec![1.0; x.len()]);
    loop {
        let expected = reference(&x, &y);
        check(if products { Terms::Products(&x, &y) } else { Terms::Values(&x) }, expected);
        if expected == 0.0 || expected.is_infinite() {
            return;
        }
        x.push(-expected);
        y.push(1.0);
    }
}

/// Values with exponent fields in `low..=low + span`: zeros, and significands that are random,
/// empty or full.
fn values(random: &mut Rng, len: usize, low: u64, span: u64) -> Vec<f64> {
    let value = |_| {
        let fraction = [0, u64::MAX, random.u64(..), random.u64(..)][random.usize(..4)] >> 12;
        let bits = random.u64(..2) << 63 | random.u64(low..=low + span) << 52 | fraction;
        if random.u8(..16) == 0 { 0.0 } else { f64::from_bits(bits) }
    };
    (0..len).map(value).collect()
}

#[test]
fn sums_and_products_of_every_width_and_magnitude() {
    let mut random = Rng::with_seed(1);
    for span in (0..320).chain([700, 1500, 2046]) {
        for low in [0, random.u64(..=2046 - span).min(120), 1023 - span / 2, 2046 - span] {
            let len = random.usize(1..if span % 50 == 0 { 1100 } else { 80 });
            let x = values(&mut random, len, low, span);
            let y_span = random.u64(..40);
            let y_low = random.u64(..2000);
            check_every_bit(x.clone(), Some(values(&mut random, len, y_low, y_span)));
            check_every_bit(x, None);
        }
    }
}

#[test]
fn products_at_the_edge_of_underflow() {
    let mut random = Rng::with_seed(2);
    for low in 480..580 {
        let x = values(&mut random, 40, low, 1);
        let y = values(&mut random, 40, low, 1);
        check_every_bit(x, Some(y));
    }
}

#[test]
fn long_inputs_whose_blocks_take_different_ways() {
    let mut random = Rng::with_seed(3);
    let runs = [(1000, 30), (0, 2000), (0, 0), (900, 200), (600, 800), (1023, 0)];
    let x: Vec<_> =
        runs.iter().flat_map(|&(low, span)| values(&mut random, 1501, low, span)).collect();
    check_every_bit(x.clone(), Some(values(&mut random, x.len(), 1000, 20)));
    check_every_bit(x, None);
}

#[test]
fn full_significands_overflow_no_level_and_no_bin() {
    for value in
        [2.0f64.next_down(), -2.0f64.next_down(), MAX / 65536.0, -f64::MIN_POSITIVE.next_down()]
    {
        let mut x = vec![value; 20_000];
        check_every_bit(x.clone(), None);
        for value in x.iter_mut().step_by(100) {
            *value = 1e-200;
        }
        check_every_bit(x, None);
    }
}

#[test]
fn ties_overflow_and_special_values() {
    let odd = 1.0f64.next_up();
    let half_ulp_of_max = (MAX - MAX.next_down()) / 2.0;
    let table: &[(&[f64], f64)] = &[
        (&[1.0, HALF_ULP], 1.0),
        (&[1.0, HALF_ULP, TINY], odd),
        (&[odd, HALF_ULP], odd.next_up()),
        (&[odd, HALF_ULP, -TINY], odd),
        (&[2.0f64.next_down(), HALF_ULP], 2.0),
        (&[f64::MIN_POSITIVE, -TINY], f64::MIN_POSITIVE.next_down()),
        (&[1e300, TINY, -1e300], TINY),
        (&[MAX, MAX, -MAX], MAX),
        (&[MAX, half_ulp_of_max], INF),
        (&[MAX, half_ulp_of_max, -TINY], MAX),
        (&[INF, -MAX, -MAX], INF),
        (&[INF, -INF], f64::NAN),
        (&[INF, f64::from_bits(u64::MAX)], f64::NAN),
    ];
    for &(values, sum) in table {
        for (sign, len) in [(1.0, values.len()), (-1.0, 64), (1.0, 10_000)] {
            let mut x: Vec<_> = values.iter().map(|value| sign * value).collect();
            x.resize(len, 0.0);
            let expected = if sum.is_nan() { sum } else { sign * sum };
            check(Terms::Values(&x), expected);
            check(Terms::Products(&x, &vec![1.0; len]), expected);
        }
    }
}

#[test]
fn products_beyond_the_range() {
    let table: &[(&[f64], &[f64], f64)] = &[
        (&[MAX, MAX, 3.0], &[MAX, -MAX, 2.0], 6.0),
        (&[MAX, INF], &[-MAX, TINY], INF),
        (&[MAX], &[-MAX], -INF),
        (&[INF], &[0.0], f64::NAN),
        (&[TINY], &[0.5], 0.0),
        (&[TINY], &[1.5], 2.0 * TINY),
        (&[TINY, TINY], &[0.5, TINY], TINY),
        (&[TINY; 4], &[0.25; 4], TINY),
        (&[1.0, HALF_ULP, TINY], &[1.0, 1.0, TINY], 1.0f64.next_up()),
    ];
    for &(x, y, expected) in table {
        check(Terms::Products(x, y), expected);
    }
}

#[test]
fn the_sign_of_zero() {
    check(Terms::Values(&[]), 0.0);
    check(Terms::Values(&[-0.0; 9]), -0.0);
    check(Terms::Values(&[-0.0, 0.0]), 0.0);
    check(Terms::Values(&[-0.0, -1.0, 1.0]), 0.0);
    check(Terms::Products(&[0.0, 2.0], &[-1.0, -0.0]), -0.0);
    check(Terms::Products(&[-0.0], &[-1.0]), 0.0);
    check(Terms::Products(&[TINY, 0.0], &[-TINY, 0.0]), -0.0);
}

#[test]
fn the_words_of_the_most_ranks_add_up() {
    let ranks = i32::MAX;
    for value in [-TINY, 2.0f64.next_down(), -1e290] {
        let mut total = Accumulator::default();
        Adder::new(1).add(&mut total, Terms::Values(&[value; 3]));
        for word in total.words_mut() {
            *word = word.checked_mul(ranks.into()).unwrap();
        }
        assert_eq!(total.round(), reference(&[value; 3], &[ranks.into(); 3]));
    }
}

#[test]
fn threads_change_nothing_and_start_only_for_long_inputs_on_several_cores() {
    let mut random = Rng::with_seed(4);
    let [x, y] = [(); 2].map(|()| values(&mut random, 3 * MIN_SHARE + 5, 1020, 5));
    for cores in [0, 1, 2, 3, 8] {
        let adder = Adder::new(cores);
        adder.add(&mut Accumulator::default(), Terms::Values(&x[..1000]));
        assert!(adder.pool.get().is_none());
        for terms in [Terms::Values(&x), Terms::Products(&x, &y)] {
            let mut total = Accumulator::default();
            adder.add(&mut total, terms);
            check(terms, total.round());
        }
        assert_eq!(adder.pool.get().is_some(), cores > 1);
    }
}
