//! A client's call to one address.

use std::net::SocketAddr;
use std::sync::Arc;

use allcomm_types::Result;

use crate::api::endpoint::Endpoint;
use crate::progress::{Progress, StateMachine};
use crate::protocol::handshake::{Handshake, Setup};
use crate::sys::process::check_process;
use crate::sys::sleep::Sleep;
use crate::transport::link::Link;

struct Call {
    /// This is `None` once it has an outcome, or nobody waits for one.
    handshake: Option<Handshake>,
    outcome: Option<Result<Link>>,
}

impl StateMachine for Call {
    fn advance(&mut self) -> bool {
        let Some(handshake) = &mut self.handshake else { return false };
        let Some(outcome) = handshake.advance().transpose() else { return false };
        self.handshake = None;
        self.outcome = Some(outcome);
        true
    }

    fn is_finished(&self) -> bool {
        self.handshake.is_none()
    }

    fn plan_sleep(&mut self, sleep: &mut Sleep) {
        if let Some(handshake) = &mut self.handshake {
            handshake.plan_sleep(sleep);
        }
    }
}

/// Ends a call and its thread, however its future ends.
struct HangUpOnDrop(Arc<Progress<Call>>);

impl Drop for HangUpOnDrop {
    fn drop(&mut self) {
        self.0.update_and_wake(|call| *call = Call { handshake: None, outcome: None });
    }
}

pub(crate) async fn connect(setup: &Arc<Setup>, address: SocketAddr) -> Result<Endpoint> {
    check_process()?;
    let handshake = Some(Handshake::call(setup.clone(), address)?);
    let call = HangUpOnDrop(Progress::start(Call { handshake, outcome: None })?);
    let link = call.0.until(|call| call.outcome.take()).await?;
    Endpoint::start(link, &setup.options)
}
