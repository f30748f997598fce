//! Async endpoints over UCX, for processes that share no launcher. They need no MPI, and work under any
//! executor.
//!
//! A message is a list of [`Frame`]s, each on the host or a GPU. A listener lets in only the clients that have its
//! [token](Options::token), and needs one unless it is on loopback. Nothing is encrypted.
//!
//! ```
//! use allcomm_ucx::{Frame, Options, Ucx};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> allcomm_ucx::Result<()> {
//! let ucx = Ucx::init(Options::new())?;
//! let listener = ucx.listen("127.0.0.1:0")?;
//! let client = ucx.connect(listener.local_addr()).await?;
//! let server = listener.accept().await?;
//!
//! client.send([Frame::from(vec![1.0, 2.0])]).await?;
//! client.close().await?;
//! while let Some(frames) = server.receive().await? {
//!     assert_eq!(frames[0].as_slice::<f64>()?, [1.0, 2.0]);
//! }
//! # Ok(()) }
//! ```

// The layers, from the top. Each uses only those after it.
mod api;

mod protocol;

mod progress;

mod transport;

mod model;

mod sys;

pub use allcomm_device::{
    Device, DeviceArray, DeviceBuffer, PinnedArray, PinnedPool, Pool, PoolSize, Stream,
};
pub use allcomm_types::{Element, ElementType, Error, ErrorKind, HostArray, Layout, Order, Result};
pub use api::endpoint::Endpoint;
pub use api::listener::Listener;
pub use api::ucx::Ucx;
pub use model::array::Array;
pub use model::frame::Frame;
pub use model::options::Options;
