//! allcomm's collectives under an unmodified MPI program, through MPI's profiling interface.
//!
//! ```text
//! mpirun -n 8 -x LD_PRELOAD=liballcomm_preload.so ./program
//! ```
//!
//! The library has no Rust interface. A call enters at `c` or `fortran`, is put into words by `call`, and
//! then goes by `intercept` to allcomm or to the real MPI.
//!
//! All ranks of a communicator must send a call the same way. MPI makes them pass one type and operator to a
//! reduction, so each can decide that alone. To a call that only moves data they may pass different types of
//! equal size. A rank with a derived type therefore *declines* such a call, inside allcomm's comparison of
//! calls, and then all pass it through. So does a rank whose buffers may be on an AMD or Intel GPU.

mod buffers;
mod c;
mod call;
mod communicators;
mod fortran;
mod handles;
mod intercept;
mod layer;
mod libraries;
mod stack;
mod tally;
