//! A report on the job, and on the routes that its calls take.

use std::fmt;

use allcomm_reduce::Isa;
use allcomm_types::{Error, Result};

use crate::backend::device::nccl_handle;
use crate::engine::communicator::Communicator;
use crate::model::call::{Call, Collective};
use crate::model::outcome::Stop;
use crate::model::route::Route;

/// The job's ranks, nodes, GPUs and libraries, the routes that calls take, and why. It displays as
/// a table.
#[derive(Clone, Debug)]
pub struct Info {
    host_route: Route,
    device_route: Result<Route>,
    rows: Vec<(&'static str, String)>,
}

impl Info {
    /// The route of host arrays. Where it is [`Route::ShmMpi`], some calls take [`Route::Mpi`].
    pub fn host_route(&self) -> Route {
        self.host_route
    }

    /// The route of device arrays, or why there is none.
    pub fn device_route(&self) -> Result<Route> {
        self.device_route.clone()
    }
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows: Vec<_> =
            self.rows.iter().map(|(name, value)| format!("{name:<14} {value}")).collect();
        f.write_str(&rows.join("\n"))
    }
}

impl Communicator {
    /// Describes the job.
    pub fn info(&self) -> Result<Info> {
        let call = Call::bare(Collective::Info);
        let (host, devices) = self.perform(&call, |engine| {
            engine.agree(&call, Ok(()), &"")?;
            engine.set_up_host()?;
            let host = engine.host().choice().expect("it was just set up").clone();
            match engine.set_up_devices() {
                Ok(devices) => Ok((host, Ok((devices.choice.clone(), devices.gpus)))),
                Err(Stop::Refused(error)) => Ok((host, Err(error))),
                Err(broken) => Err(broken),
            }
        })?;
        let member = self.member();
        let (fewest, most) =
            member.topology.node_sizes().fold((usize::MAX, 0), |(a, b), n| (a.min(n), b.max(n)));
        let each = if fewest == most { most.to_string() } else { format!("{fewest} to {most}") };
        let cores = match member.placement.cores {
            0 => "fewer cores than ranks, so waits yield at once".into(),
            cores => format!("{cores} core(s) for this rank"),
        };
        let gpu = self.device().map(|device| {
            let (major, minor) = device.cuda_version();
            let count = devices.as_ref().map_or("?".into(), |(_, gpus)| gpus.to_string());
            format!(
                "{count} in use; this rank has {device:?}, with a driver for CUDA {major}.{minor}"
            )
        });
        let or_none = |text: Result<String>| text.unwrap_or_else(|error| format!("none: {error}"));
        let mut rows = vec![
            ("ranks", self.size().to_string()),
            ("nodes", format!("{}, with {each} rank(s) on each", self.node_count())),
            ("CPU", format!("{}; {cores}", Isa::best().name())),
            ("GPUs", or_none(gpu)),
            ("allcomm", env!("CARGO_PKG_VERSION").into()),
            ("MPI", member.comm().transport.describe_mpi()),
            ("NCCL", or_none(nccl_handle::version(&member.settings))),
            ("settings", member.settings.common().replace("ALLCOMM_", "").replace('\n', " ")),
            (
                "messages",
                if member.has_rings() { "shared memory inside a node" } else { "mpi" }.into(),
            ),
            ("host arrays", format!("{}: {}", host.route, host.why)),
        ];
        if host.route == Route::ShmMpi {
            let rule = "mpi where each two ranks have 16 KiB or more for each other, in gathers, scatters, all-to-alls and \
                        folds in rank order";
            rows.push(("", rule.into()));
        }
        let device_route = devices.as_ref().map(|(choice, _)| choice.route).map_err(Error::clone);
        rows.push((
            "device arrays",
            or_none(devices.map(|(choice, _)| format!("{}: {}", choice.route, choice.why))),
        ));
        Ok(Info { host_route: host.route, device_route, rows })
    }
}
