//! allcomm's collectives under an unmodified MPI program, through MPI's profiling interface.
//!
//! ```text
//! mpirun -n 8 -x LD_PRELOAD=liballcomm_preload.so ./program
//! ```
//!
//! The library has no Rust interface. A call comes in at `entries`, and goes by `intercept` to `takeover` or to the real MPI. For that,
//! `staging` brings its device buffers to the host, and `requests` keeps them until a non-blocking call is over.

mod blocks;
mod call;
mod communicators;
mod creation;
mod datatypes;
mod entries;
mod errors;
mod flat;
mod fortran;
mod handles;
mod intercept;
mod layer;
mod libraries;
mod memory;
mod mirror;
mod refusal;
mod requests;
mod staging;
mod takeover;
mod tally;
