//! `allcomm check`: one table of cases, on every route available, against a serial fold.
//!
//! A *pass* (`pass`) is a fresh communicator with one route, chunk size and mode. It runs *cases*
//! (`case`), which are single calls, dealt from the `table`. For each, a rank lays out its `buffers`:
//! what they hold before the call, and what they must hold afterwards. It works that out alone, from
//! `periods` of seeded `inputs` and with the `reference` arithmetic. The `runner` provides the memory,
//! and `calls` makes the call. `sequences` cover what takes several calls, and `composite` and `host_only` the
//! calls that fit no row of the table.
//!
//! The library's table of collectives says only which calls there are. What each must do is stated
//! again in `form`, and the ranks pool their findings apart from the library's collectives, so that the verdict
//! doesn't depend on the code that it judges.

mod barrier;
mod buffers;
mod calls;
mod case;
mod command;
mod composite;
mod digest;
mod form;
mod host_only;
mod inputs;
mod number;
mod pass;
mod periods;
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
