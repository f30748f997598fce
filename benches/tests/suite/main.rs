//! The tests of the benchmarks' programs and of the bundle's script, in one binary.

mod bundle;
mod compare;
