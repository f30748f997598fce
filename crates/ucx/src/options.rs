//! The settings.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use allcomm_device::Device;
use allcomm_types::Result;

use crate::Frame;
use crate::header::Limits;

pub(crate) type Allocator = Arc<dyn Fn(usize) -> Result<Frame> + Send + Sync>;

/// Settings for [`Ucx::init`](crate::Ucx::init).
#[derive(Clone, Default)]
#[must_use]
pub struct Options {
    pub(crate) transport: BTreeMap<String, String>,
    pub(crate) device: Option<Device>,
    pub(crate) device_frames_on_host: bool,
    pub(crate) limits: Limits,
    pub(crate) connect_timeout: Option<Duration>,
    /// For host frames, and for device ones.
    pub(crate) allocators: [Option<Allocator>; 2],
}

impl Options {
    /// The defaults: UCX's own transports, and no GPU.
    pub fn new() -> Self {
        Self::default()
    }

    /// One of UCX's settings, such as `("TLS", "tcp")`. Its variable, here `UCX_TLS`, wins.
    pub fn transport(mut self, name: &str, value: &str) -> Self {
        self.transport.insert(name.trim_start_matches("UCX_").into(), value.into());
        self
    }

    /// The GPU that device frames are received on, through its default pool and on its default stream. Host
    /// frames then come from its pinned pool.
    pub fn device(self, device: &Device) -> Self {
        Self { device: Some(device.clone()), ..self }
    }

    /// Receives device frames as host frames, which needs no GPU.
    pub fn device_frames_on_host(self, on: bool) -> Self {
        Self { device_frames_on_host: on, ..self }
    }

    /// How long [`connect`](crate::Ucx::connect) waits for each address to answer: 30 s by default.
    /// `Duration::MAX` waits for ever.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: Some(timeout), ..self }
    }

    /// The most frames that a peer's message may have: 65,536 by default.
    pub fn max_frames(self, frames: usize) -> Self {
        Self { limits: Limits { frames, ..self.limits }, ..self }
    }

    /// The most bytes that the frames of a peer's message may have in all: 4 GiB by default.
    pub fn max_bytes(self, bytes: usize) -> Self {
        Self { limits: Limits { bytes, ..self.limits }, ..self }
    }

    /// What makes a frame of a given number of bytes, for each host frame that a blind receive gets. It may
    /// run on another thread, and must not use the endpoint.
    pub fn host_allocator(
        mut self,
        allocate: impl Fn(usize) -> Result<Frame> + Send + Sync + 'static,
    ) -> Self {
        self.allocators[0] = Some(Arc::new(allocate));
        self
    }

    /// The same for device frames.
    pub fn device_allocator(
        mut self,
        allocate: impl Fn(usize) -> Result<Frame> + Send + Sync + 'static,
    ) -> Self {
        self.allocators[1] = Some(Arc::new(allocate));
        self
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { transport, device, limits, .. } = self;
        write!(f, "Options({transport:?}, {device:?}, {limits:?})")
    }
}
