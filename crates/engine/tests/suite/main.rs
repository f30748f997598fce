//! The engine's tests, on ranks that are threads. They need no MPI.

mod raw;
mod scale;
