//! The arithmetic rules, value by value, at every position of a tile and on every instruction set.

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut};

use super::*;
use ElementType::*;

fn folded(isa: Isa, reduction: Reduction, inputs: &[Vec<u8>]) -> Vec<u8> {
    let mut result = vec![0xA5; inputs[0].len()];
    let sources: Vec<_> = inputs.iter().map(|input| input.as_ptr()).collect();
    let ranks = inputs.len();
    let dst = result.as_mut_ptr();
    let bytes = result.len();
    // It streams only with an odd number of inputs, so that both kinds of store are tried.
    let streams = ranks % 2 == 1 && dst.addr().is_multiple_of(STREAMED);
    let mut echo = vec![0x5A; bytes];
    let sources = &sources;
    let echoes = &[echo.as_mut_ptr().cast_const()];
    // SAFETY: the inputs, the result and its echo are separate and equally long.
    unsafe {
        dispatch(reduction, &FoldOperands { isa, ranks, sources, dst, echoes, bytes, streams });
    }
    end_streaming();
    assert!(echo == result);
    result
}

#[track_caller]
fn check<T: Pod>(element: ElementType, op: Op, values: &[T], expected: T) {
    const COUNT: usize = 2 * TILE + 8 + 3;
    let inputs: Vec<_> = values.iter().map(|value| bytes_of(value).repeat(COUNT)).collect();
    for isa in Isa::available() {
        let result = folded(isa, Reduction::new(element, op).unwrap(), &inputs);
        assert!(result == bytes_of(&expected).repeat(COUNT), "{op} of {element}, {}", isa.name());
    }
}

#[test]
fn integers_wrap_and_keep_their_sign() {
    check(U8, Op::Sum, &[200u8, 100], 44);
    check(I16, Op::Sum, &[i16::MAX, 1], i16::MIN);
    check(I32, Op::Prod, &[1i32 << 30, -6], i32::MIN);
    check(U64, Op::Max, &[1, 1u64 << 63], 1 << 63);
    check(I64, Op::Max, &[1, i64::MIN], 1);
    check(U8, Op::Min, &[255u8, 3], 3);
    check(I8, Op::Min, &[-1i8, 3], -1);
    check(U32, Op::BitAnd, &[0xff00_ff00u32, 0x0ff0_0ff0], 0x0f00_0f00);
    check(U16, Op::BitOr, &[0x0f00u16, 0x0ff0], 0x0ff0);
    check(I64, Op::BitXor, &[-1i64, 5, 1], !4);
}

#[test]
fn min_and_max_propagate_nan_and_order_zeros() {
    let odd_nan = f64::from_bits(0xfff0_0000_0000_0123);
    let nan = f64::from_bits(0x7ff8 << 48);
    for op in [Op::Min, Op::Max, Op::Sum] {
        check(F64, op, &[odd_nan, 1.0, f64::NEG_INFINITY], nan);
        check(F64, op, &[0.0, odd_nan, 2.0], nan);
        check(F16, op, &[0x3c00u16, 0xfd01], 0x7e00);
        check(Bf16, op, &[0x3f80u16, 0xff81], 0x7fc0);
    }
    for zeros in [[0.0f32, -0.0], [-0.0, 0.0]] {
        check(F32, Op::Min, &zeros, -0.0);
        check(F32, Op::Max, &zeros, 0.0);
    }
    check(F64, Op::Max, &[-3.0, -2.0, -4.0], -2.0f64);
}

#[test]
fn floats_fold_from_the_left() {
    check(F64, Op::Sum, &[1e16, 1.0, -1e16, 1.0], 1.0f64);
    check(F32, Op::Avg, &[1.0, 2.0, 2.0], 5.0f32 / 3.0);
    check(Complex64, Op::Prod, &[[1.0, 2.0], [3.0, 4.0]], [-5.0, 10.0f64]);
    check(Complex32, Op::Avg, &[[1.0, 2.0], [3.0, 4.0]], [2.0, 3.0f32]);
}

#[test]
fn halves_round_once() {
    check(F16, Op::Sum, &[2048.0, 1.0, 1.0].map(f16::from_f32), f16::from_f32(2050.0));
    check(F16, Op::Avg, &[f16::MAX, f16::MAX], f16::MAX);
    check(Bf16, Op::Sum, &[256.0, 1.0, 1.0].map(bf16::from_f32), bf16::from_f32(258.0));
}

#[test]
fn random_bits_fold_alike_on_every_instruction_set_and_at_every_position() {
    let mut random = fastrand::Rng::with_seed(1);
    for &element in ElementType::ALL {
        for reduction in Op::ALL.iter().filter_map(|&op| Reduction::new(element, op).ok()) {
            let size = element.size();
            let ranks = random.usize(1..6);
            let mut inputs = vec![vec![0u8; size * random.usize(300..700)]; ranks];
            for input in &mut inputs {
                random.fill(input);
            }
            let one = |at: usize| {
                let column: Vec<_> =
                    inputs.iter().map(|input| input[at..][..size].into()).collect();
                folded(Isa(Level::Baseline), reduction, &column)
            };
            let expected: Vec<u8> = (0..inputs[0].len()).step_by(size).flat_map(one).collect();
            for isa in Isa::available() {
                assert!(folded(isa, reduction, &inputs) == expected, "{reduction:?}, {isa:?}");
            }
        }
    }
}

#[test]
fn the_destination_may_be_a_source() {
    let first = vec![1.5f64; 100];
    let mut second = vec![2.0f64; 100];
    let dst = cast_slice_mut::<_, u8>(&mut second).as_mut_ptr();
    let sources = [cast_slice::<_, u8>(&first).as_ptr(), dst];
    // SAFETY: both arrays hold 800 bytes.
    unsafe { fold(Reduction::new(F64, Op::Prod).unwrap(), 2, &sources, dst, 800, Stores::Cached) };
    assert_eq!(second, [3.0; 100]);
}
