//! `allcomm check`: one table of cases, on every route available, against a serial fold.
//!
//! A *pass* (`pass`) is a fresh communicator with one route, chunk size and mode. It runs *cases*
//! (`case`) dealt from the `table`. For each, a rank lays out its `buffers`: what they hold before
//! the call, and what they must hold afterwards, which it works out alone from seeded `inputs` by
//! the `reference` arithmetic. The `runner` makes the call. `sequences` cover what takes several
//! calls, and `composite` the calls that fit no row of the table. The ranks pool their findings apart from the library, so that the verdict doesn't depend
//! on the code that it judges.

mod barrier;
mod buffers;
mod case;
mod command;
mod composite;
mod digest;
mod inputs;
mod number;
mod pass;
mod reference;
mod report;
mod runner;
mod scope;
mod sequences;
mod storage;
mod survey;
mod table;
mod target;

pub use command::{Arguments, check, run};
pub use report::{Report, Verdict};
pub use scope::Scope;
