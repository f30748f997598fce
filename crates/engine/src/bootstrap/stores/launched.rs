//! A rank of a launcher that has a key-value store.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use allcomm_net::store::{Invitation, STORE_VARIABLE};
use allcomm_types::{Error, Result};

use super::ancestors;
use super::meeting::{Meeting, Store};
use super::ours::OurStore;
use super::reaching::Place;
use super::torch::TorchStore;
use crate::bootstrap::pairing::InitCall;
use crate::bootstrap::sockets::listener::Listener;
use crate::bootstrap::sockets::reach::Reach;
use crate::bootstrap::start::Resolved;
use crate::engine::communicator::Communicator;
use crate::model::collective::Collective;
use crate::model::config::Config;
use crate::model::variables::environment;

/// How long a rank that runs the store stays after a failure, for the others to read the meeting's result. They then find
/// the failure themselves, which says more than the store's end.
const LAST_READS: Duration = Duration::from_millis(500);

/// Who runs the store in which the ranks meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreKind {
    /// `allcomm run` does, as `ALLCOMM_STORE` says.
    Ours,
    /// torchrun's agent does, at `MASTER_ADDR` and `MASTER_PORT`.
    TorchAgent,
    /// Nobody does yet, and rank 0 is to start one there.
    HostedByRankZero,
}

/// This process's place in such a launcher's job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launched {
    /// This is below the size.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Where they meet.
    pub store: StoreKind,
}

/// A connection to the store, and the host that it is on.
struct Opened {
    store: Box<dyn Store>,
    host: String,
}

impl Launched {
    /// Joins all the launcher's ranks. The caller must see to it that [`wind_down`](crate::raw::wind_down) is called at exit.
    pub fn join(self, config: Config) -> Result<Arc<Communicator>> {
        self.join_for(None, config)
    }

    /// [`join`](Self::join), which also makes sure that a `call` of `init` has met the right ones.
    pub(crate) fn join_for(
        self,
        call: Option<&InitCall>,
        config: Config,
    ) -> Result<Arc<Communicator>> {
        let members = Vec::from_iter(0..self.size);
        let timeout = Resolved::from(config.clone()).settings.limits.timeout;
        let (listener, addresses) =
            self.meet(&members, timeout).map_err(|error| error.during(Collective::Init))?;
        let joined = listener.join_for(call, &addresses, &members, config);
        if joined.is_err() && self.rank == 0 && self.store == StoreKind::HostedByRankZero {
            thread::sleep(LAST_READS);
        }
        joined
    }

    /// Starts to listen, and returns the listener with the addresses of all the `members`.
    fn meet(
        self,
        members: &[usize],
        timeout: Option<Duration>,
    ) -> Result<(Listener, Vec<Vec<u8>>)> {
        if self.size == 1 {
            let listener = Listener::new(Reach::ThisNode)?;
            let addresses = vec![listener.address()];
            return Ok((listener, addresses));
        }
        let Opened { mut store, host } = self.open_store(timeout)?;
        let listener = Listener::new(Reach::Toward(host))?;
        ancestors::take_rank(&mut *store, self.rank)?;
        // Several of torchrun's jobs may share a store.
        let name =
            format!("allcomm/init/{}", environment("TORCHELASTIC_RUN_ID").unwrap_or_default());
        let meeting = Meeting { name: &name, rank: self.rank, members, timeout };
        let addresses = meeting.all_gather(&mut *store, listener.address())?;
        Ok((listener, addresses))
    }

    fn open_store(self, timeout: Option<Duration>) -> Result<Opened> {
        let store = match self.store {
            StoreKind::Ours => {
                let invitation =
                    Invitation::decode(&environment(STORE_VARIABLE).unwrap_or_default())?;
                OurStore::of_launcher(&invitation, timeout)?
            }
            StoreKind::HostedByRankZero => {
                OurStore::of_rank_zero(master()?, self.rank, self.size, timeout)?
            }
            StoreKind::TorchAgent => {
                let place = master()?;
                let host = place.host.clone();
                return Ok(Opened { store: Box::new(TorchStore::connect(place, timeout)?), host });
            }
        };
        Ok(Opened { host: store.place.host.clone(), store: Box::new(store) })
    }
}

/// The place that `MASTER_ADDR` and `MASTER_PORT` name.
fn master() -> Result<Place> {
    let variable = |name: &str| {
        let text =
            environment(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        text.ok_or_else(|| {
            Error::invalid(format!("RANK and WORLD_SIZE describe a job, but {name} is not set"))
        })
    };
    let host = variable("MASTER_ADDR")?.trim_matches(['[', ']']).to_owned();
    let port = variable("MASTER_PORT")?;
    match port.parse() {
        Ok(port @ 1..) => Ok(Place { host, port }),
        _ => Err(Error::invalid(format!("MASTER_PORT is {port:?}, and not the number of a port"))),
    }
}
