//! The settings, and the frames that they give a receive.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use allcomm_device::{Device, DeviceBuffer, PinnedArray};
use allcomm_net::Secret;
use allcomm_types::{Error, ErrorKind, Result, zeroed_vec};

use crate::model::frame::Frame;
use crate::model::header::{FrameInfo, Limits};

type Allocator = Arc<dyn Fn(usize) -> Result<Frame> + Send + Sync>;

/// Settings for [`Ucx::init`](crate::Ucx::init).
#[derive(Clone, Default)]
#[must_use]
pub struct Options {
    pub(crate) transport: BTreeMap<String, String>,
    pub(crate) device: Option<Device>,
    token: Option<String>,
    device_frames_on_host: bool,
    pub(crate) limits: Limits,
    pub(crate) connect_timeout: Option<Duration>,
    host_allocator: Option<Allocator>,
    device_allocator: Option<Allocator>,
}

impl Options {
    /// The defaults: UCX's own transports, the token in `ALLCOMM_TOKEN`, and no GPU.
    pub fn new() -> Self {
        Self::default()
    }

    /// One of UCX's settings, such as `("TLS", "tcp")`. Its variable, here `UCX_TLS`, wins.
    pub fn transport(mut self, name: &str, value: &str) -> Self {
        self.transport.insert(name.trim_start_matches("UCX_").into(), value.into());
        self
    }

    /// The token that a listener and its clients must share, in the place of that in `ALLCOMM_TOKEN`. Spaces
    /// around it don't count. It is never sent, but one that is short can be guessed, so use a random one.
    pub fn token(self, token: &str) -> Self {
        Self { token: Some(token.into()), ..self }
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
    /// `Duration::MAX` waits for ever. A listener gives a client as long, once that has proved the token.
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

    /// Sets the function that makes a frame of a given number of bytes, for each host frame that
    /// [`receive`](crate::Endpoint::receive) gets. It may run on another thread, and must not use the
    /// endpoint.
    pub fn host_allocator(
        mut self,
        allocate: impl Fn(usize) -> Result<Frame> + Send + Sync + 'static,
    ) -> Self {
        self.host_allocator = Some(Arc::new(allocate));
        self
    }

    /// Does what [`host_allocator`](Self::host_allocator) does, for device frames.
    pub fn device_allocator(
        mut self,
        allocate: impl Fn(usize) -> Result<Frame> + Send + Sync + 'static,
    ) -> Self {
        self.device_allocator = Some(Arc::new(allocate));
        self
    }

    /// Returns the secret of the token, if there is one.
    pub(crate) fn secret(&self) -> Result<Option<Secret>> {
        let Some(token) = &self.token else { return Ok(Secret::from_environment()) };
        match Secret::from_token(token) {
            Some(secret) => Ok(Some(secret)),
            None => Err(Error::invalid(
                "Options::token is blank; to have no token, leave it out and unset ALLCOMM_TOKEN",
            )),
        }
    }

    fn receives_on_device(&self, info: FrameInfo) -> bool {
        info.on_device && !self.device_frames_on_host
    }

    /// Whether [`allocate`](Self::allocate) would make a plain `Vec<u8>`.
    pub(crate) fn allocates_vec(&self, info: FrameInfo) -> bool {
        !self.receives_on_device(info) && self.host_allocator.is_none() && self.device.is_none()
    }

    /// Makes a frame for a receive that brings no buffers.
    pub(crate) fn allocate(&self, info: FrameInfo) -> Result<Frame> {
        let size = info.size;
        let frame = if self.receives_on_device(info) {
            self.allocate_on_device(size)
        } else {
            self.allocate_on_host(size)
        }?;
        if frame.len() != size {
            let message = format!("asked for {size} bytes, the allocator made {frame:?}");
            return Err(Error::invalid(message));
        }
        Ok(frame)
    }

    fn allocate_on_host(&self, size: usize) -> Result<Frame> {
        if let Some(allocator) = &self.host_allocator {
            return call(allocator, size);
        }
        match &self.device {
            Some(device) => {
                Ok(PinnedArray::<u8>::uninitialized(device.pinned_pool(), size)?.into())
            }
            None => Ok(zeroed_vec::<u8>(size)?.into()),
        }
    }

    fn allocate_on_device(&self, size: usize) -> Result<Frame> {
        if let Some(allocator) = &self.device_allocator {
            return call(allocator, size);
        }
        let Some(device) = &self.device else {
            let message = "it has a device frame, and this side has no GPU; set Options::device, or \
                           Options::device_frames_on_host";
            return Err(Error::new(ErrorKind::Unavailable, message));
        };
        Ok(DeviceBuffer::new(&device.default_stream(), size)?.into())
    }
}

/// Calls the user's `allocator`, and makes an error of its panic.
fn call(allocator: &Allocator, size: usize) -> Result<Frame> {
    catch_unwind(AssertUnwindSafe(|| allocator(size)))
        .unwrap_or_else(|_| Err(Error::invalid("the allocator panicked")))
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { transport, device, limits, .. } = self;
        write!(f, "Options({transport:?}, {device:?}, {limits:?})")
    }
}
