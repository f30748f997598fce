//! What every device route does, and what it is given.

use std::fmt::Debug;
use std::sync::Arc;

use allcomm_device::driver::RawStream;
use allcomm_device::kernel::Guard;
use allcomm_device::{Capture, Device};
use allcomm_types::plan::Plan;
use allcomm_types::{Error, Result};

use crate::backend::device::identity;
use crate::backend::device::nccl::wire::Nccl;
use crate::backend::device::pairs::PairPath;
use crate::backend::device::shared::slabs::{Closing, Slabs};
use crate::backend::device::streams::drain::drain;
use crate::backend::device::streams::meetings::MeetingLaunch;
use crate::backend::device::streams::turn::Turn;
use crate::backend::host::routes::Host;
use crate::model::call::Call;
use crate::model::describe::DeviceArrays;
use crate::model::outcome::Outcome;
use crate::model::route::Route;
use crate::progress::team::Team;

/// What enqueues a call's own kernels, which read the other ranks' arrays, in a stream and with a guard. The route puts them where
/// every rank's arrays are the call's.
pub(crate) type PeerReader<'a> = &'a dyn Fn(&Device, RawStream, Guard) -> Result<()>;

/// One rank's collective on device arrays, once the ranks have agreed on it.
pub(crate) struct DeviceCall<'a> {
    /// What the ranks have compared.
    pub call: &'a Call,
    /// Who sends which block to whom.
    pub plan: &'a Plan<'a>,
    /// What takes the place of that plan, on a route that [allows it](DeviceBackend::lets_kernels_read_peers).
    pub reader: Option<PeerReader<'a>>,
    /// The arrays' streams, and whether this rank waits for them.
    pub arrays: DeviceArrays,
    /// The graph capture that those streams are part of, if any.
    pub capture: Option<Arc<Capture>>,
    /// Whether the call is blocking on every rank. If even one enqueues it, all must take the algorithm for enqueued calls.
    pub all_ranks_wait: bool,
}

impl DeviceCall<'_> {
    /// Writes the operator's identity and waits for that, if this rank's result is the identity.
    ///
    /// # Safety
    /// The plan's destination is valid, and the arrays' streams are live.
    pub(super) unsafe fn fill_identity_now(&self, device: &Device) -> Result<()> {
        // SAFETY: the caller keeps the destination and the streams, and nothing runs meanwhile.
        unsafe { self.fill_identity_during(device, || Ok(())) }
    }

    /// Does what [`fill_identity_now`](Self::fill_identity_now) does, and runs `steps` before it waits.
    ///
    /// # Safety
    /// The plan's destination is valid, and the arrays' streams are live. If this rank's result is the identity, the steps
    /// don't use its destination.
    pub(super) unsafe fn fill_identity_during<T, E: From<Error>>(
        &self,
        device: &Device,
        steps: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        if !self.plan.gets_identity() {
            return steps();
        }
        let [_, destinations_stream] = self.arrays.streams;
        // SAFETY: the caller keeps the destination and its stream, which is drained even after an error.
        let filled = unsafe { identity::fill(self.call, self.plan, device, destinations_stream) };
        let outcome = filled.map_err(E::from).and_then(|()| steps());
        // SAFETY: the caller keeps the streams live.
        let drained = unsafe { drain(device, &self.arrays.streams) };
        let value = outcome?;
        drained?;
        Ok(value)
    }
}

/// A collective that is being put in a stream.
pub(crate) struct StreamCall<'a> {
    /// The call without its mode, in which the ranks may differ.
    pub call: Call,
    /// Its blocks are not empty, unless there is a reader to take its place.
    pub plan: &'a Plan<'a>,
    pub reader: Option<PeerReader<'a>>,
    pub launch: MeetingLaunch,
}

/// Whether a route's work can be captured into a graph, and replayed.
pub(crate) enum Replays {
    Always,
    /// Only if each rank on a GPU has a hardware queue of its own. A whole graph goes into a queue, and holds back another
    /// rank's behind it.
    WithQueuePerRank,
    /// The host takes part in the work, or its flags have fixed values.
    Never,
}

/// One rank's side of a device route.
///
/// A route neither checks arguments nor chooses. For each collective it is asked to [`make_ready`](Self::make_ready), then
/// whether it will [`run_from_host`](Self::run_from_host), and if not, to [`enqueue`](Self::enqueue). Order, tickets,
/// deadlines and failures are not its business, but it must show the [`slabs`](Self::slabs) and the [`nccl`](Self::nccl) in
/// which its work can wait.
pub(crate) trait DeviceBackend: Debug + Send {
    /// Collective. Makes what `call` needs, if it is the first of its kind. All ranks decide alike.
    fn make_ready(&mut self, _team: Team, _device: &Device, _call: &DeviceCall) -> Outcome<()> {
        Ok(())
    }

    /// Whether the host drives its blocking calls. Their streams are then drained before the ranks agree. Those on which
    /// all ranks wait may fold blocks whose lengths vary, which they do in rank order.
    fn drives_blocking_calls(&self) -> bool {
        false
    }

    /// Runs `call` to its end, and returns the route that it took. It returns `None`, on all ranks and having done nothing,
    /// for a call that is to be enqueued instead.
    ///
    /// # Safety
    /// The plan's arrays are valid, all ranks pass matching plans, and `prepare` has accepted the call. The ranks have just
    /// agreed on it, so none is still in the last one.
    unsafe fn run_from_host(
        &mut self,
        _team: Team,
        _host: &mut Host,
        _device: &Device,
        _call: &DeviceCall,
    ) -> Outcome<Option<Route>> {
        Ok(None)
    }

    /// Puts `work` in the stream of the `turn`. The route has been [made ready](Self::make_ready) for it.
    ///
    /// # Safety
    /// The plan's arrays stay valid, and free of other access, until its work is over. All ranks pass matching plans.
    unsafe fn enqueue(&mut self, turn: &mut Turn, host: &mut Host, work: &StreamCall)
    -> Result<()>;

    /// Whether a kernel can use the other ranks' arrays at their own addresses, so that a call may bring a [`PeerReader`].
    fn lets_kernels_read_peers(&self) -> bool {
        false
    }

    fn replays(&self) -> Replays {
        Replays::Never
    }

    /// Collective. Makes what the [`pair_path`](Self::pair_path) needs.
    fn set_up_pairs(&mut self, _team: Team, _device: &Device) -> Outcome<()> {
        Ok(())
    }

    /// The way that bytes travel between two ranks, outside a collective.
    fn pair_path(&self) -> PairPath<'_> {
        PairPath::Host
    }

    /// The slabs in which its streams meet, once it has some.
    fn slabs(&self) -> Option<&Arc<Slabs>> {
        None
    }

    /// Its communicator of NCCL's, if this rank has one.
    fn nccl(&self) -> Option<&Nccl> {
        None
    }

    /// The bytes that it holds apart from those two.
    fn other_scratch_bytes(&self) -> usize {
        0
    }

    /// Lets go of whatever else it shares with the other ranks, before this rank leaves.
    fn release(&mut self, _closing: Closing) {}
}
