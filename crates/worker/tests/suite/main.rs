//! The tests of the worker.

mod mpi_jobs;
