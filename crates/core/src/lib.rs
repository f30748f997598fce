//! Collective communication on host and GPU arrays, for programs launched by `mpirun`.
//!
//! One call takes the fastest route that the job's layout allows, and gives the right answer or an
//! error that says why. Before any data is written, the ranks compare their calls.
//!
//! ```
//! use allcomm::Op;
//!
//! let world = allcomm::init()?;
//! let mut field = vec![1.0; 1000];
//! world.all_reduce_in_place(&mut field, Op::Sum)?;
//! assert_eq!(field[0], world.size() as f64);
//! # Ok::<(), allcomm::Error>(())
//! ```
//!
//! Start at [`Communicator`]. [`Config`] lists the settings, [`Buffer`] what a call accepts, and
//! [`Op`] the arithmetic.

mod buffer;
mod call;
mod collectives;
mod communicator;
mod config;
mod describe;
mod device;
mod disagreement;
mod engine;
mod enqueue;
mod exact;
mod groups;
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub mod guest;
mod host;
mod info;
mod interop;
mod link;
mod local;
mod messages;
mod mpi;
mod non_blocking;
mod pairwise;
mod placement;
mod point_to_point;
mod queue;
mod record;
mod request;
mod route;
mod shaped;
mod shared_array;
mod timeline;
mod topology;
mod varying;

pub use allcomm_device::{
    Contents, Device, DeviceArray, DeviceBuffer, DeviceView, DeviceViewMut, IntoDevice,
    PinnedArray, PinnedPool, Pool, PoolSize, PoolStats, Region, Stream, Tally, dlpack,
    encode_strings,
};
pub use allcomm_types::trace::{Phase, Profile};
#[doc(hidden)]
pub use allcomm_types::units;
pub use allcomm_types::{
    Element, ElementType, Error, ErrorKind, HostArray, Layout, Op, Order, Result,
};
pub use buffer::{Buffer, BufferMut, OnDevice, Owned};
pub use communicator::{Communicator, init, init_with};
pub use config::{Config, DeviceRoute, HostRoute};
pub use info::Info;
pub use local::layout_of;
pub use messages::Message;
pub use record::{Stats, Usage};
pub use request::{Request, Requests, wait_all};
pub use route::Route;
pub use shaped::CutAxis;
pub use shared_array::SharedArray;
pub use varying::Parts;
