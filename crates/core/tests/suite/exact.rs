//! Exact sums over several ranks: any split, any route, and their errors.

use std::iter::zip;
use std::ops::Range;

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use allcomm::{Communicator, HostArray, Layout, Order};
use fastrand::Rng;
use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{Float, ToPrimitive};

use crate::common::{assert_bits, fails, on_host_routes, still_works};

/// The dot product in rational arithmetic, rounded once.
fn reference(x: &[f64], y: &[f64]) -> f64 {
    /// Times two to this power, the product of any two finite values is a whole number.
    const SCALE: i32 = 2200;
    let product = |(x, y): (&f64, &f64)| {
        let (x, x_unit, x_sign) = x.integer_decode();
        let (y, y_unit, y_sign) = y.integer_decode();
        (BigInt::from(x) * y * (x_sign * y_sign)) << (SCALE + i32::from(x_unit + y_unit))
    };
    BigRational::new_raw(zip(x, y).map(product).sum(), BigInt::from(1) << SCALE).to_f64().unwrap()
}

/// Values of either sign, with exponent fields in `fields`.
fn values(random: &mut Rng, len: usize, fields: Range<u64>) -> Vec<f64> {
    const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;
    const EXPONENT_FIELD: u64 = f64::INFINITY.to_bits();
    let value = |_| {
        let sign_and_fraction = random.u64(..) & !EXPONENT_FIELD;
        f64::from_bits(sign_and_fraction | random.u64(fields.clone()) << FRACTION_BITS)
    };
    (0..len).map(value).collect()
}

/// This rank's part of `len` elements, which may be empty. All ranks draw the same cuts.
fn part(world: &Communicator, random: &mut Rng, len: usize) -> Range<usize> {
    let cut = |_| [0, len, random.usize(..=len), random.usize(..=len)][random.usize(..4)];
    let mut cuts: Vec<_> = (1..world.size()).map(cut).chain([0, len]).collect();
    cuts.sort_unstable();
    cuts[world.rank()]..cuts[world.rank() + 1]
}

fn random_splits(world: &Communicator, random: &mut Rng) {
    for fields in [1020..1026, 900..1100, 0..3, 0..1000] {
        // Terms of any size that cancel, and between them those that are left.
        let noise = values(random, 700, 0..2047);
        let scale = values(random, 700, 0..2047);
        let minus = noise.iter().map(|value| -value).collect();
        let x = [noise, values(random, 900, fields), minus].concat();
        let y = [scale.clone(), values(random, 900, 1000..1030), scale].concat();
        let sum = reference(&x, &vec![1.0; x.len()]);
        let dot = reference(&x, &y);
        for _ in 0..5 {
            let mine = part(world, random, x.len());
            assert_bits(world.exact_sum(&x[mine.clone()]), sum);
            assert_bits(world.exact_dot(&x[mine.clone()], &y[mine]), dot);
        }
    }
}

fn edge_cases(world: &Communicator, random: &mut Rng) {
    let max = f64::MAX;
    let infinity = f64::INFINITY;
    let half_ulp = f64::EPSILON / 2.0;
    let table: [(&[f64], f64); 9] = [
        (&[], 0.0),
        (&[-0.0, -0.0], -0.0),
        (&[-0.0, 0.0], 0.0),
        (&[1.0, half_ulp], 1.0),
        (&[1.0, half_ulp, 5e-324], 1.0 + f64::EPSILON),
        (&[max, max, -max], max),
        (&[max, max, -infinity], -infinity),
        (&[infinity, -infinity], f64::NAN),
        (&[1.0, -f64::NAN], f64::NAN),
    ];
    for (x, sum) in table {
        for _ in 0..5 {
            assert_bits(world.exact_sum(&x[part(world, random, x.len())]), sum);
        }
    }
}

#[test]
fn any_split_gives_the_correctly_rounded_result() {
    for ranks in [1, 2, 3, 5] {
        on_host_routes(ranks, |world| {
            let mut random = Rng::with_seed(1);
            random_splits(&world, &mut random);
            edge_cases(&world, &mut random);
        });
    }
}

#[test]
fn ranks_that_differ_get_an_error_that_names_the_call() {
    on_host_routes(3, |world| {
        let odd = world.rank() == 1;
        let x = [1.0; 4];
        let result = if odd { world.exact_dot(&x, &x) } else { world.exact_sum(&x) };
        fails(result, Mismatch, &["rank 1 called exact_dot,", "called exact_sum;"]);
        let result = world.exact_dot(&x, &x[usize::from(odd)..]);
        let kind = if odd { InvalidArgument } else { PeerFailed };
        fails(result, kind, &["exact_dot", "x holds 4 x f64 and y 3"]);
        let matrix = |order| HostArray::<f64>::zeros(Layout::new([2, 3], order)).unwrap();
        let result = world.exact_dot(&matrix(Order::C), &matrix(Order::Fortran));
        fails(result, InvalidArgument, &["Fortran order"]);
        still_works(&world);
    });
}
