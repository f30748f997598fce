//! The seam between this crate and a GPU: the few driver calls that allcomm needs.

use std::any::Any;
use std::fmt::Debug;
use std::marker::PhantomData;

use allcomm_types::Result;

use crate::kernel::Kernel;

/// A driver's handle on a stream. Zero is the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RawStream(pub usize);

impl RawStream {
    /// `CU_STREAM_LEGACY`, another name for the default stream.
    const LEGACY: usize = 1;
    /// `CU_STREAM_PER_THREAD`, which names another stream in each thread.
    const PER_THREAD: usize = 2;

    /// The stream to use for another library's `handle`: one that is the same in every thread.
    ///
    /// The default stream stands in for the per-thread ones. CUDA puts its work behind all that is
    /// enqueued on any of them, and their later work behind its own.
    #[inline]
    pub fn from_foreign(handle: usize) -> Self {
        match handle {
            Self::LEGACY | Self::PER_THREAD => Self::default(),
            _ => Self(handle),
        }
    }
}

/// A driver's handle on an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawEvent(pub usize);

/// A driver's handle on a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawContext(pub usize);

/// A driver's number for a thread's rules during graph captures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CaptureMode(pub u32);

impl CaptureMode {
    /// In CUDA's default mode, one thread's query or allocation ruins a capture on any other. Not in this one.
    const RELAXED: Self = Self(2);
}

/// Keeps a driver's context current, and the thread's calls clear of graph captures on other streams.
/// Then it gives the thread back what it had: the program may be working on another GPU.
#[must_use]
pub struct Current<'a> {
    driver: &'a dyn Driver,
    context: Option<RawContext>,
    mode: CaptureMode,
    on_this_thread: PhantomData<*const ()>,
}

impl<'a> Current<'a> {
    #[inline]
    pub(crate) fn new(driver: &'a dyn Driver) -> Result<Self> {
        let context = driver.bind()?;
        let mode = driver.exchange_capture_mode(CaptureMode::RELAXED);
        Ok(Self { driver, context, mode, on_this_thread: PhantomData })
    }
}

impl Drop for Current<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.mode != CaptureMode::RELAXED {
            self.driver.exchange_capture_mode(self.mode);
        }
        if let Some(context) = self.context {
            // SAFETY: the context was current when this was made, and so is live.
            unsafe { self.driver.restore(context) }
        }
    }
}

/// What lets another process map an allocation.
pub type IpcHandle = [u8; 64];

/// Another process's allocation, mapped into this one.
#[derive(Clone, Copy, Debug)]
pub struct ImportedMemory {
    /// Where it starts.
    pub address: *mut u8,
    /// Its length in bytes.
    pub size: usize,
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the host to the device.
    Up,
    /// From the device to the host.
    Down,
    /// From device memory to device memory.
    Within,
}

/// Equally long runs of bytes at equal distances.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// The length of each.
    pub bytes: usize,
    /// The bytes from the start of one to that of the next.
    pub stride: isize,
    /// How many there are.
    pub count: usize,
}

/// How rows lie on the host, in a copy between it and a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowsOnHost {
    /// As they do on the GPU.
    Alike,
    /// One after another, with no gaps.
    Packed,
}

impl Rows {
    /// The strides at the source and at the destination of a copy in that `direction`.
    pub(crate) fn strides(self, direction: Direction, on_host: RowsOnHost) -> (isize, isize) {
        match (on_host, direction) {
            (RowsOnHost::Packed, Direction::Up) => (self.bytes as isize, self.stride),
            (RowsOnHost::Packed, Direction::Down) => (self.stride, self.bytes as isize),
            _ => (self.stride, self.stride),
        }
    }
}

/// What identifies a GPU.
#[derive(Clone, Debug)]
pub struct Identity {
    /// Its number in this process, which says nothing about other processes.
    pub ordinal: usize,
    /// An id that is the same in every process.
    pub uuid: [u8; 16],
    /// The product name.
    pub name: String,
    /// The newest CUDA that the driver supports, as major and minor.
    pub cuda_version: (u32, u32),
}

/// A stream memory operation of `cuStreamBatchMemOp`: what a stream does to a word of pinned memory.
#[derive(Clone, Copy, Debug)]
pub enum Flag {
    /// Writes the word, after the stream's earlier work.
    WriteValue {
        /// The GPU's address of the word.
        word: *mut u32,
        /// What is written.
        value: u32,
    },
    /// Holds the stream's later work until the word has [reached](has_reached) a value.
    WaitValue {
        /// The GPU's address of the word.
        word: *mut u32,
        /// What it must reach.
        value: u32,
    },
}

/// Whether a `count` that wraps is at or past `value`.
#[inline]
pub fn has_reached(count: u32, value: u32) -> bool {
    count.wrapping_sub(value) as i32 >= 0
}

/// A driver's handle on an instantiated graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawGraph(pub usize);

/// What a graph keeps alive.
pub type Attached = Box<dyn Any + Send>;

/// One GPU's primary context. Calls may come from any thread.
///
/// No method disturbs a graph capture, unless it is given a [captured](Self::stream_is_captured) stream.
/// On a [background thread](crate::mark_background_thread), it then waits for the capture to end.
pub trait Driver: Debug + Send + Sync {
    /// What identifies the GPU.
    fn identity(&self) -> &Identity;

    /// Makes the context current, and returns the other one that was, if any.
    fn bind(&self) -> Result<Option<RawContext>>;

    /// Makes a context that [`bind`](Self::bind) has displaced current again.
    ///
    /// # Safety
    /// The context is live.
    unsafe fn restore(&self, context: RawContext);

    /// Sets the calling thread's mode, and returns the one that it had.
    fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        mode
    }

    /// The other GPUs on which this process has a primary context. Creates none.
    fn other_contexts(&self) -> Vec<usize>;

    /// Waits for all streams.
    fn synchronize(&self) -> Result<()>;

    /// Allocates so many `bytes` of device memory, which are not 0.
    fn allocate(&self, bytes: usize) -> Result<*mut u8>;

    /// Frees an allocation, once all work that may use it is over.
    ///
    /// # Safety
    /// `address` came from [`allocate`](Self::allocate), and is not used again.
    unsafe fn free(&self, address: *mut u8);

    /// Makes the handle by which another process can map an allocation.
    ///
    /// # Safety
    /// `allocation` came from [`allocate`](Self::allocate), and has not been freed.
    unsafe fn export(&self, allocation: *mut u8) -> Result<IpcHandle>;

    /// Maps another process's allocation.
    fn import(&self, handle: &IpcHandle) -> Result<ImportedMemory>;

    /// Unmaps another process's allocation, once all work that may use it is over.
    ///
    /// # Safety
    /// `address` came from [`import`](Self::import), and is not used again.
    unsafe fn close_import(&self, address: *mut u8);

    /// Pins host memory, and maps it for the GPU.
    ///
    /// # Safety
    /// The range stays mapped in this process until it is unpinned.
    unsafe fn pin(&self, host: *mut u8, bytes: usize) -> Result<()>;

    /// Undoes [`pin`](Self::pin), once the kernels and flags that use the range are over.
    ///
    /// # Safety
    /// `host` starts a pinned range, which no pending copy uses.
    unsafe fn unpin(&self, host: *mut u8);

    /// Where kernels and streams find pinned memory.
    ///
    /// # Safety
    /// `host` lies in a pinned range.
    unsafe fn address_on_device(&self, host: *mut u8) -> Result<*mut u8>;

    /// Lets kernels use this process's allocations on another GPU, which is open.
    fn enable_peer(&self, ordinal: usize) -> Result<()>;

    /// Makes a stream that doesn't synchronise with the default one.
    fn create_stream(&self) -> Result<RawStream>;

    /// Destroys a stream. Its work still runs.
    ///
    /// # Safety
    /// The stream came from [`create_stream`](Self::create_stream), and is not used again.
    unsafe fn destroy_stream(&self, stream: RawStream);

    /// Whether using it now would join or ruin a graph capture: its own or, for the default stream, that
    /// of a stream which synchronises with it.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn stream_is_captured(&self, _stream: RawStream) -> bool {
        false
    }

    /// The stream's id, which unlike its handle is never given to another stream.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn stream_id(&self, stream: RawStream) -> Result<u64>;

    /// Whether the stream's later work would also wait for the default stream's.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn stream_is_blocking(&self, stream: RawStream) -> Result<bool>;

    /// Whether all of the stream's work is over.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn stream_is_idle(&self, stream: RawStream) -> Result<bool>;

    /// Waits for all of the stream's work.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()>;

    /// Makes an event that keeps no time.
    fn create_event(&self) -> Result<RawEvent>;

    /// Destroys an event. The waits for it still end.
    ///
    /// # Safety
    /// The event is live, and is not used again.
    unsafe fn destroy_event(&self, event: RawEvent);

    /// Moves the event to the stream's present end.
    ///
    /// # Safety
    /// The event and the stream are live.
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()>;

    /// Holds the stream's later work until the event is reached.
    ///
    /// # Safety
    /// The event and the stream are live.
    unsafe fn stream_wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()>;

    /// Whether the event has been reached.
    ///
    /// # Safety
    /// The event is live.
    unsafe fn event_is_done(&self, event: RawEvent) -> Result<bool>;

    /// Waits until the event is reached.
    ///
    /// # Safety
    /// The event is live.
    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()>;

    /// Enqueues a copy.
    ///
    /// # Safety
    /// The stream is live, and both ranges stay valid, and free of conflicting access, until the work is over.
    unsafe fn copy(
        &self,
        direction: Direction,
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
        stream: RawStream,
    ) -> Result<()>;

    /// Enqueues a copy of `rows`, which are described as they lie on the GPU.
    ///
    /// # Safety
    /// The stream is live, and every row on both sides stays valid, and free of conflicting access, until the work is over.
    unsafe fn copy_strided(
        &self,
        direction: Direction,
        src: *const u8,
        dst: *mut u8,
        rows: Rows,
        on_host: RowsOnHost,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller keeps the stream live, and every row valid on both sides.
        unsafe { copy_each_row(self, direction, src, dst, rows, on_host, stream) }
    }

    /// Enqueues the setting of so many `bytes` to one `value`.
    ///
    /// # Safety
    /// The stream is live, and the range stays valid, and free of conflicting access, until the work is over.
    unsafe fn fill(&self, dst: *mut u8, value: u8, bytes: usize, stream: RawStream) -> Result<()>;

    /// Enqueues writes of words and waits for words, in order.
    ///
    /// # Safety
    /// The stream is live, and each word stays pinned until the stream is past it.
    unsafe fn signal(&self, flags: &[Flag], stream: RawStream) -> Result<()>;

    /// Loads the kernels, so that a later [`launch`](Self::launch) needs no memory and no compiler.
    fn load_kernels(&self) -> Result<()>;

    /// Enqueues a kernel.
    ///
    /// # Safety
    /// The stream is live, and the memory that the kernel uses stays valid, and free of conflicting access, until the work is over.
    unsafe fn launch(&self, kernel: Kernel, stream: RawStream) -> Result<()>;

    /// Names the capture that the stream is part of, if any.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn capture_id(&self, stream: RawStream) -> Result<Option<u64>>;

    /// Drops `object`, on some thread, once the graph that the stream is being captured to can no longer run.
    ///
    /// # Safety
    /// The stream is live, and is being captured.
    unsafe fn attach_to_capture(&self, stream: RawStream, object: Attached) -> Result<()>;

    /// Has the stream's later work recorded, and not run.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()>;

    /// Ends the capture, and instantiates its graph.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph>;

    /// Enqueues a graph's work.
    ///
    /// # Safety
    /// The graph and the stream are live, and the memory that the graph uses stays valid until its work is over.
    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()>;

    /// Destroys a graph. Its launches still finish.
    ///
    /// # Safety
    /// The graph is live, and is not used again.
    unsafe fn destroy_graph(&self, graph: RawGraph);
}

/// Does what [`Driver::copy_strided`] does, with a copy for each row.
///
/// # Safety
/// The stream is live, and every row stays valid on both sides, and free of conflicting access, until the copies are over.
pub(crate) unsafe fn copy_each_row(
    driver: &(impl Driver + ?Sized),
    direction: Direction,
    src: *const u8,
    dst: *mut u8,
    rows: Rows,
    on_host: RowsOnHost,
    stream: RawStream,
) -> Result<()> {
    let (src_stride, dst_stride) = rows.strides(direction, on_host);
    for row in 0..rows.count as isize {
        let row_src = src.wrapping_offset(row * src_stride);
        let row_dst = dst.wrapping_offset(row * dst_stride);
        // SAFETY: the caller keeps the stream, and this row on both sides.
        unsafe { driver.copy(direction, row_src, row_dst, rows.bytes, stream) }?;
    }
    Ok(())
}
