//! A report on the job, and on the routes that its calls take.

use std::fmt;

use allcomm_reduce::Isa;
use allcomm_types::Result;

use crate::backend::device::nccl_version;
use crate::engine::communicator::Communicator;
use crate::model::call::Call;
use crate::model::collective::Collective;
use crate::model::outcome::Stop;
use crate::model::route::{Choice, Route};
use crate::progress::member::Member;

/// The job's ranks, nodes, GPUs and libraries, the routes that calls take, and why. It displays as
/// a table.
#[derive(Clone, Debug)]
pub struct Info {
    host_route: Route,
    device_route: Result<Route>,
    rows: Vec<Row>,
}

/// A line of the table.
#[derive(Clone, Debug)]
struct Row {
    name: &'static str,
    value: String,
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
            self.rows.iter().map(|Row { name, value }| format!("{name:<14} {value}")).collect();
        f.write_str(&rows.join("\n"))
    }
}

/// The routes that a communicator has set up.
struct Routes {
    host: Choice,
    device: Result<DeviceSetUp>,
}

/// What came of setting up the route for device arrays.
struct DeviceSetUp {
    choice: Choice,
    /// The number of different GPUs that the ranks use.
    gpus: usize,
}

impl Communicator {
    /// Describes the job.
    pub fn info(&self) -> Result<Info> {
        let call = Call::bare(Collective::Info);
        let routes = self.perform(&call, |engine| {
            engine.agree(&call, Ok(()), &"")?;
            engine.set_up_host()?;
            let host = engine.host().choice().expect("it was just set up").clone();
            let device = match engine.set_up_devices() {
                Ok(devices) => {
                    Ok(DeviceSetUp { choice: devices.choice.clone(), gpus: devices.gpus })
                }
                Err(Stop::Refused(error)) => Err(error),
                Err(broken) => return Err(broken),
            };
            Ok(Routes { host, device })
        })?;
        Ok(Info {
            rows: self.info_rows(&routes),
            host_route: routes.host.route,
            device_route: routes.device.map(|device| device.choice.route),
        })
    }

    fn info_rows(&self, routes: &Routes) -> Vec<Row> {
        let member = self.member();
        let mut rows = Vec::new();
        let mut add = |name, value: String| rows.push(Row { name, value });
        add("ranks", self.size().to_string());
        add("nodes", describe_nodes(member));
        add("CPU", describe_cpu(member));
        add("GPUs", or_none(self.describe_gpus(routes)));
        add("allcomm", env!("CARGO_PKG_VERSION").into());
        add("MPI", member.comm().transport.describe_mpi());
        add("transport", member.comm().transport.describe());
        if let Some(interface) = member.comm().transport.describe_interface() {
            add("interface", interface);
        }
        add("NCCL", or_none(nccl_version(&member.settings)));
        add("settings", member.settings.common().replace("ALLCOMM_", "").replace('\n', " "));
        let messages = if member.has_rings() { "shared memory inside a node" } else { "mpi" };
        add("messages", messages.into());
        add("host arrays", describe_choice(&routes.host));
        if routes.host.route == Route::ShmMpi {
            let exception = "mpi where each two ranks have 16 KiB or more for each other, in gathers, scatters, \
                             all-to-alls and folds in rank order";
            add("", exception.into());
        }
        let device = match &routes.device {
            Ok(device) => Ok(describe_choice(&device.choice)),
            Err(error) => Err(error.clone()),
        };
        add("device arrays", or_none(device));
        rows
    }

    fn describe_gpus(&self, routes: &Routes) -> Result<String> {
        let device = self.device()?;
        let (major, minor) = device.cuda_version();
        let count = routes.device.as_ref().map_or("?".into(), |set_up| set_up.gpus.to_string());
        Ok(format!(
            "{count} in use; this rank has {device:?}, with a driver for CUDA {major}.{minor}"
        ))
    }
}

fn describe_nodes(member: &Member) -> String {
    let fewest = member.topology.fewest_on_a_node();
    let most = member.topology.most_on_a_node();
    let each = if fewest == most { most.to_string() } else { format!("{fewest} to {most}") };
    format!("{}, with {each} rank(s) on each", member.topology.nodes())
}

fn describe_cpu(member: &Member) -> String {
    let isa = Isa::best().name();
    match member.placement.cores {
        0 => format!("{isa}; fewer cores than ranks, so waits yield at once"),
        cores => format!("{isa}; {cores} core(s) for this rank"),
    }
}

fn describe_choice(choice: &Choice) -> String {
    format!("{}: {}", choice.route, choice.why)
}

/// The `text`, or why there is none.
fn or_none(text: Result<String>) -> String {
    text.unwrap_or_else(|error| format!("none: {error}"))
}
