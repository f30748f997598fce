//! One call's place in a stream, and what the call can do there.

use allcomm_device::driver::RawStream;
use allcomm_device::{Device, Launching};
use allcomm_types::Result;

use super::proxy::Proxy;
use super::rendezvous::Rendezvous;
use super::watch::Watch;
use crate::progress::team::Team;

/// What a call is given while it enqueues its work. Its stream is live, and behind the communicator's earlier calls.
pub(crate) struct Turn<'a> {
    pub team: Team<'a>,
    pub device: &'a Device,
    pub(super) stream: RawStream,
    /// Whether the work is being captured into a graph, and so doesn't run yet.
    pub(super) is_captured: bool,
    /// The number by which the kernels tell this call from the next. It is never zero, and counts captured calls too.
    pub(super) call: u32,
    /// The ticket that the work must write at its end. A kernel that will write it takes it, and a graph has none.
    pub(super) ticket: Option<u32>,
    pub(super) watch: &'a Watch,
    pub(super) rendezvous: &'a Rendezvous,
    pub(super) proxy: &'a mut Proxy,
}

impl Turn<'_> {
    #[inline]
    pub fn stream(&self) -> RawStream {
        self.stream
    }

    /// Waits until `peers` have enqueued the same step, if the ranks are threads.
    pub(in crate::backend::device) fn line_up(
        &self,
        peers: impl Iterator<Item = usize> + Clone,
    ) -> Result<()> {
        self.rendezvous.line_up(self.team, peers)
    }

    /// Has `launch` enqueue kernels that wait for those of `peers`.
    ///
    /// Ranks that are threads return only once the peers have launched theirs. So no rank goes back to the program, which
    /// may stall the driver, while a kernel waits for one that is yet to be launched.
    #[inline]
    pub fn launch_in_step(
        &self,
        peers: impl Iterator<Item = usize> + Clone,
        launch: impl FnOnce(RawStream) -> Result<()>,
    ) -> Result<()> {
        if !self.rendezvous.is_needed() || self.is_captured {
            return launch(self.stream);
        }
        let _launching = Launching::begin();
        launch(self.stream)?;
        self.line_up(peers)
    }

    /// Has the proxy run `task` on the host, once the stream has done its work so far. It returns the task's number, for
    /// [`hold_for_task`](Self::hold_for_task).
    ///
    /// The task exchanges data with those of `peers`. It is run once, and is told whether it may go ahead, or else why not.
    pub fn run_on_proxy(
        &mut self,
        peers: impl Iterator<Item = usize> + Clone,
        task: impl FnMut(Result<()>) -> Result<()> + Send + 'static,
    ) -> Result<u32> {
        // SAFETY: a turn's stream is live, and behind the earlier calls and so their tasks.
        let number = unsafe { self.proxy.run_after(self.stream, Box::new(task)) }?;
        self.line_up(peers)?;
        Ok(number)
    }

    /// Holds the stream's later work until the proxy's task `number` is over.
    pub fn hold_for_task(&self, number: u32) -> Result<()> {
        // SAFETY: a turn's stream is live.
        unsafe { self.proxy.hold(self.stream, number) }
    }

    /// The GPU's address of the word to which the work writes anything but zero if its result is [spoiled](Watch::check).
    pub(in crate::backend::device) fn spoiled_word(&self) -> *mut u8 {
        self.watch.spoiled_word()
    }
}
