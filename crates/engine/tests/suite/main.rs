//! The engine's tests, on ranks that are threads. They need no MPI.

mod calls;
mod common;
mod messages;
mod raw;
mod scale;
mod ucx;
mod waits;
