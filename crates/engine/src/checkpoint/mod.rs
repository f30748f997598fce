//! Checkpoints: one `.npy` file for an array that is cut among the ranks.
//!
//! A rank's block of a grid is thousands of short rows in the file, and a parallel file system is slow at those: each takes a
//! request, and neighbouring ranks fight over the locks. So the ranks first trade cells, as in MPI-IO's collective buffering.
//!
//! A *slab* is a box of the global array that is contiguous in the file, and has at most 8 MiB (`slabs`). Each rank is given an equal
//! share of the slabs, which follow each other in the file. In each *round* every rank moves one slab: between the ranks' fields and
//! its buffer by a [redistribution](crate::redistribution) (`field`), and between its buffer and the file by one system call. A file
//! in Fortran order only changes the slabs, and the redistribution transposes them.
//!
//! Every step that touches the file ends with a vote, so a failure on one rank stops all at the same point, and the communicator
//! goes on. Each vote is a wait of its own, so the timeout applies to one step and not to the whole file.
//!
//! `write` fills a *partial file* beside its target, which is renamed once all ranks have flushed it (`replacement`). `read` checks
//! the header (`npy`) and the length before it touches the field. The modules below are listed from the lowest.

mod files;

mod slabs;

pub(crate) mod field;

mod npy;

mod replacement;

pub(crate) mod write;

pub(crate) mod read;
