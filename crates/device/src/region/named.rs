//! Regions, and the list of them that keeps their names apart.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use allcomm_types::process::Origin;
use allcomm_types::{Element, Error, HostArray, Layout, Result, lock};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::contents::Contents;
use super::strings;
use crate::array::DeviceArray;
use crate::device::Device;
use crate::dlpack::Location;
use crate::driver::{Direction, IpcHandle};
use crate::slab::{Mapping, Slab};
use crate::stream::Stream;

/// A named block of GPU memory that several processes can use. Cloning is cheap.
///
/// Its methods are complete on return. Nothing orders them with another process's work, or with work
/// on a [view](Self::view): agree on who uses the memory when. Keep a region until the processes that
/// opened it have let go.
///
/// ```no_run
/// # use allcomm_device::{Device, Region};
/// # fn main() -> allcomm_types::Result<()> {
/// let region = Region::create("input", &Device::open(0)?, 64)?;
/// region.fill(0, &[&[1.0f32; 12], &[2.0f32; 4]])?;
/// println!("{}", region.handle()); // For `Region::open`, or Triton, in another process.
/// assert_eq!(region.read::<f32>(0, [4, 4])?[15], 2.0);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Region(Arc<RegionState>);

struct RegionState {
    name: String,
    size: usize,
    handle: IpcHandle,
    stream: Stream,
    memory: Backing,
}

enum Backing {
    Own(Slab),
    Mapped(Mapping),
    /// Another region of this process, since CUDA can't open a handle in the process that made it.
    Reopened(Region),
}

impl Backing {
    fn size(&self) -> usize {
        match self {
            Self::Own(slab) => slab.size(),
            Self::Mapped(mapping) => mapping.size(),
            Self::Reopened(own) => own.size(),
        }
    }
}

/// The regions of this process.
static LIVE: Mutex<Vec<Weak<RegionState>>> = Mutex::new(Vec::new());

/// The process that first locked [`LIVE`].
static LISTED_IN: OnceLock<Origin> = OnceLock::new();

impl Region {
    /// `size` bytes of zeros. No other live region of this process may have the `name`.
    pub fn create(name: &str, device: &Device, size: usize) -> Result<Self> {
        Self::register(name, device, size, |stream, _| {
            let slab = Slab::new(device, size)?;
            // SAFETY: the slab is that long, and freeing it would wait.
            unsafe { device.driver().fill(slab.as_ptr(), 0, size, stream.raw()) }?;
            stream.synchronize()?;
            Ok((slab.handle()?, Backing::Own(slab)))
        })
    }

    /// The first `size` bytes behind another process's [`handle`](Self::handle), on the same GPU.
    pub fn open(name: &str, device: &Device, handle: &str, size: usize) -> Result<Self> {
        Self::register(name, device, size, |_, live| {
            let bytes = BASE64.decode(handle.trim()).ok();
            let handle: IpcHandle = bytes
                .and_then(|bytes| bytes.try_into().ok())
                .ok_or_else(|| Error::invalid("the handle is not 64 bytes in base64"))?;
            let has_made_handle = |other: &&Self| {
                other.0.handle == handle
                    && matches!(other.0.memory, Backing::Own(_))
                    && other.device() == device
            };
            let memory = match live.iter().find(has_made_handle) {
                Some(own) => Backing::Reopened(own.clone()),
                None => Backing::Mapped(Mapping::open(device, &handle)?),
            };
            let available = memory.size();
            if size > available {
                return Err(Error::invalid(format!(
                    "the handle has {available} bytes, not {size}"
                )));
            }
            Ok((handle, memory))
        })
    }

    /// Adds a region to the list. `make` is given its stream and the other regions, and returns its memory with the handle of that.
    fn register(
        name: &str,
        device: &Device,
        size: usize,
        make: impl FnOnce(&Stream, &[Self]) -> Result<(IpcHandle, Backing)>,
    ) -> Result<Self> {
        let register = || {
            device.origin().check()?;
            LISTED_IN.get_or_init(Origin::here).check()?;
            let mut all = lock(&LIVE);
            all.retain(|region| region.strong_count() > 0);
            let live: Vec<_> = all.iter().filter_map(Weak::upgrade).map(Self).collect();
            if live.iter().any(|region| region.name() == name) {
                return Err(Error::invalid("a live region has that name"));
            }
            if size == 0 {
                return Err(Error::invalid("its size is 0"));
            }
            let stream = device.new_stream()?;
            let (handle, memory) = make(&stream, &live)?;
            let region = Arc::new(RegionState { name: name.into(), size, handle, stream, memory });
            all.push(Arc::downgrade(&region));
            Ok(Self(region))
        };
        register().map_err(|error| error.during(format!("region {name:?}")))
    }

    /// The regions that this process has created or opened and still holds, oldest first.
    pub fn live() -> Vec<Self> {
        if LISTED_IN.get().is_none_or(|origin| origin.is_inherited()) {
            return Vec::new();
        }
        lock(&LIVE).iter().filter_map(Weak::upgrade).map(Self).collect()
    }

    /// Its name in this process.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// The GPU.
    pub fn device(&self) -> &Device {
        self.0.stream.device()
    }

    /// The CUDA IPC handle in base64, as Triton takes it.
    pub fn handle(&self) -> String {
        BASE64.encode(self.0.handle)
    }

    /// The address of `len` bytes from `offset` on, if the region has them.
    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8> {
        let name = self.name();
        let size = self.size();
        if offset.checked_add(len).is_none_or(|end| end > size) {
            return Err(Error::invalid(format!(
                "region {name:?}: {len} bytes from {offset} on pass its end, at {size}"
            )));
        }
        match &self.0.memory {
            Backing::Own(slab) => Ok(slab.as_ptr().wrapping_add(offset)),
            Backing::Mapped(mapping) => Ok(mapping.as_ptr().wrapping_add(offset)),
            Backing::Reopened(own) => own.locate(offset, len),
        }
    }

    /// Copies `parts`, one after another with no padding, from byte `offset` on. Returns where they end.
    /// If they don't all fit, nothing is written.
    pub fn fill(&self, offset: usize, parts: &[&dyn Contents]) -> Result<usize> {
        let parts: Vec<_> = parts.iter().map(|part| part.bytes()).collect::<Result<_>>()?;
        let total = parts.iter().fold(0usize, |total, part| total.saturating_add(part.len));
        let mut dst = self.locate(offset, total)?;
        let here = Location::Device(self.device().ordinal());
        for (index, part) in parts.iter().enumerate() {
            let overlaps = part.address < dst.wrapping_add(total)
                && dst.cast_const() < part.address.wrapping_add(part.len);
            let problem = match part.location {
                Location::Host => continue,
                other if other != here => "is on another GPU",
                _ if overlaps => "is itself in the bytes to be filled",
                _ => continue,
            };
            return Err(Error::invalid(format!(
                "region {:?}: part {index} {problem}",
                self.name()
            )));
        }
        for part in parts {
            let direction = if part.location == here { Direction::Within } else { Direction::Up };
            let stream = part.stream.unwrap_or(&self.0.stream);
            // SAFETY: the part is borrowed, and its place lies in the region.
            unsafe { stream.copy_now(direction, part.address, dst, part.len) }?;
            dst = dst.wrapping_add(part.len);
        }
        Ok(offset + total)
    }

    /// Copies an array from byte `offset` on to the host. `layout` is a length, a shape or a `Layout`.
    pub fn read<T: Element>(
        &self,
        offset: usize,
        layout: impl Into<Layout>,
    ) -> Result<HostArray<T>> {
        let layout = layout.into();
        let bytes = layout.bytes(T::TYPE)?;
        let src = self.locate(offset, bytes)?;
        let mut array = HostArray::<T>::zeros(layout)?;
        // SAFETY: both hold that many bytes, and any bits are a `T`.
        unsafe { self.0.stream.copy_now(Direction::Down, src, array.as_mut_ptr().cast(), bytes) }?;
        Ok(array)
    }

    /// Reads `count` strings, as [`encode_strings`](super::encode_strings) lays them out, from byte
    /// `offset` on.
    pub fn read_strings(&self, offset: usize, count: usize) -> Result<Vec<Vec<u8>>> {
        self.locate(offset, 0)?;
        let fetch = |at, len: usize| self.read(offset + at, len).map(HostArray::into_vec);
        strings::decode(count, self.size() - offset, fetch)
    }

    /// The memory from byte `offset` on as an array on `stream`, with no copy. It keeps the region alive.
    pub fn view<T: Element>(
        &self,
        stream: &Stream,
        offset: usize,
        layout: impl Into<Layout>,
    ) -> Result<DeviceArray<T>> {
        let layout = layout.into();
        let address = self.locate(offset, layout.bytes(T::TYPE)?)?;
        // SAFETY: the region holds the elements, on that GPU, for as long as it lives.
        unsafe {
            DeviceArray::foreign(stream, self.device().ordinal(), address, layout, self.clone())
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({:?}, {} bytes on {:?})", self.name(), self.size(), self.device())
    }
}
