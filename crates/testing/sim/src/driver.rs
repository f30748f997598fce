//! The simulated driver.

use std::thread;

use allcomm_device::driver::{
    Attached, Direction, Driver, Flag, Identity, ImportedMemory, IpcHandle, RawContext, RawEvent,
    RawGraph, RawStream,
};
use allcomm_device::kernel::Kernel;
use allcomm_types::{Error, ErrorKind, Result};

use crate::gpu::{Gpu, Recorded};
use crate::kernels::Launched;
use crate::memory::locate_on_host;
use crate::work::Work;

impl Driver for Gpu {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn bind(&self) -> Result<Option<RawContext>> {
        self.make_current();
        drop(self.enter()?);
        Ok(None)
    }

    unsafe fn restore(&self, _: RawContext) {
        unreachable!("a simulated GPU displaces no context")
    }

    fn allocate(&self, bytes: usize) -> Result<*mut u8> {
        self.enter()?.memory.allocate(bytes)
    }

    unsafe fn free(&self, address: *mut u8) {
        self.drain_all();
        self.state().memory.free(address);
    }

    fn other_contexts(&self) -> Vec<usize> {
        self.state().other_contexts.clone()
    }

    fn synchronize(&self) -> Result<()> {
        self.drain_all();
        Ok(())
    }

    unsafe fn export(&self, allocation: *mut u8) -> Result<IpcHandle> {
        let state = self.enter()?;
        if !state.has_ipc {
            return Err(Error::new(ErrorKind::Device, "this simulated GPU has no IPC"));
        }
        state.memory.export(allocation)
    }

    fn import(&self, handle: &IpcHandle) -> Result<ImportedMemory> {
        self.enter()?.memory.import(handle)
    }

    unsafe fn close_import(&self, address: *mut u8) {
        // SAFETY: the caller uses the mapping no more, and here it is kept as an allocation is.
        unsafe { self.free(address) }
    }

    unsafe fn pin(&self, host: *mut u8, bytes: usize) -> Result<()> {
        self.enter()?.memory.pin(host, bytes)
    }

    unsafe fn unpin(&self, host: *mut u8) {
        let range = self.state().memory.unpin(host);
        let is_used = self.state().queues.has_copy_in(range);
        assert!(!is_used, "memory was unpinned under a pending copy");
        self.drain_all();
    }

    unsafe fn address_on_device(&self, host: *mut u8) -> Result<*mut u8> {
        drop(self.enter()?);
        Ok(host)
    }

    fn enable_peer(&self, _: usize) -> Result<()> {
        Err(Error::new(ErrorKind::Device, "simulated GPUs can't reach each other"))
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(self.enter()?.queues.create_stream())
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        self.state().queues.destroy_stream(stream);
    }

    unsafe fn stream_is_blocking(&self, stream: RawStream) -> Result<bool> {
        Ok(stream == RawStream::default())
    }

    unsafe fn stream_is_idle(&self, stream: RawStream) -> Result<bool> {
        let mut state = self.enter()?;
        let end = state.end_of(stream)?;
        Ok(state.queues.poll(end))
    }

    unsafe fn stream_id(&self, stream: RawStream) -> Result<u64> {
        Ok(stream.0 as u64)
    }

    unsafe fn stream_is_captured(&self, stream: RawStream) -> bool {
        self.state().captures.contains_key(&stream)
    }

    // As in CUDA, a wait that fails leaves no work running.
    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        let outcome = self.enter().map(drop);
        let end = self.state().end_of(stream)?;
        self.reach(end);
        outcome
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(self.enter()?.queues.create_event())
    }

    unsafe fn destroy_event(&self, event: RawEvent) {
        self.state().queues.destroy_event(event);
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.enter()?.queues.record(event, stream);
        Ok(())
    }

    unsafe fn stream_wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let queues = &mut self.enter()?.queues;
        queues.push(stream, Work::Wait(queues.mark_of(event)));
        Ok(())
    }

    unsafe fn event_is_done(&self, event: RawEvent) -> Result<bool> {
        let queues = &mut self.enter()?.queues;
        Ok(queues.poll(queues.mark_of(event)))
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        let outcome = self.enter().map(drop);
        let mark = self.state().queues.mark_of(event);
        self.reach(mark);
        outcome
    }

    unsafe fn copy(
        &self,
        direction: Direction,
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
        stream: RawStream,
    ) -> Result<()> {
        let mut state = self.enter()?;
        let on_device = |address| state.memory.locate_on_device(address, bytes);
        let src = if direction == Direction::Up { locate_on_host(src) } else { on_device(src) };
        let dst = if direction == Direction::Down { locate_on_host(dst) } else { on_device(dst) };
        state.push(stream, Work::Copy { src, dst, bytes });
        Ok(())
    }

    unsafe fn fill(&self, dst: *mut u8, value: u8, bytes: usize, stream: RawStream) -> Result<()> {
        let mut state = self.enter()?;
        let dst = state.memory.locate_on_device(dst, bytes);
        state.push(stream, Work::Fill { dst, value, bytes });
        Ok(())
    }

    fn load_kernels(&self) -> Result<()> {
        self.enter().map(drop)
    }

    unsafe fn launch(&self, kernel: Kernel, stream: RawStream) -> Result<()> {
        if matches!(kernel, Kernel::Meeting(_)) {
            self.start_pump();
        }
        let mut state = self.enter()?;
        state.compute_work += 1;
        let work = Work::Kernel(Launched::new(kernel, &state.memory));
        state.push(stream, work);
        Ok(())
    }

    unsafe fn signal(&self, flags: &[Flag], stream: RawStream) -> Result<()> {
        self.start_pump();
        let mut state = self.enter()?;
        state.compute_work += flags.len() as u64;
        for &flag in flags {
            state.push(stream, Work::Flag(flag));
        }
        Ok(())
    }

    unsafe fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        Ok(self.state().captures.get(&stream).map(|capture| capture.id))
    }

    unsafe fn attach_to_capture(&self, stream: RawStream, object: Attached) -> Result<()> {
        self.state().captures.get_mut(&stream).expect("it is not captured").attached.push(object);
        Ok(())
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        let mut state = self.enter()?;
        state.end_of(stream)?;
        state.last_capture_id += 1;
        let id = state.last_capture_id;
        state.captures.insert(stream, Recorded { id, ..Recorded::default() });
        Ok(())
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let mut state = self.state();
        let graph = state.captures.remove(&stream).expect("it is not captured");
        let handle = graph.id as usize;
        state.graphs.insert(handle, graph);
        Ok(RawGraph(handle))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        let mut state = self.enter()?;
        for work in state.graphs[&graph.0].work.clone() {
            state.push(stream, work);
        }
        Ok(())
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) {
        let gone = self.state().graphs.remove(&graph.0);
        let gpu = self.this.upgrade();
        // As in CUDA, what is attached goes later, after the launches.
        thread::spawn(move || {
            if let Some(gpu) = gpu {
                gpu.drain_all();
            }
            drop(gone);
        });
    }
}
