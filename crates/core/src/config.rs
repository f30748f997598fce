//! The settings: what a program asks for, and what results with the environment's variables.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use allcomm_device::Device;
use allcomm_types::units::{Bytes, normalize, parse_bytes, parse_duration};
use allcomm_types::{Error, Result};

use crate::link::watch::Limits;

/// The route for host arrays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HostRoute {
    /// The fastest that the job allows.
    #[default]
    Auto,
    /// Shared memory. All ranks must be on one node.
    Shm,
    /// MPI alone.
    Mpi,
}

/// The route for device arrays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceRoute {
    /// The fastest that the job allows.
    #[default]
    Auto,
    /// NCCL, even if ranks share a GPU, which NCCL itself usually refuses.
    Nccl,
    /// On the one GPU that all ranks share.
    Ipc,
    /// Through pinned host memory.
    Staged,
}

const HOST_ROUTES: &[(&str, HostRoute)] =
    &[("auto", HostRoute::Auto), ("shm", HostRoute::Shm), ("mpi", HostRoute::Mpi)];
const DEVICE_ROUTES: &[(&str, DeviceRoute)] = &[
    ("auto", DeviceRoute::Auto),
    ("nccl", DeviceRoute::Nccl),
    ("ipc", DeviceRoute::Ipc),
    ("staged", DeviceRoute::Staged),
];
const SWITCH: &[(&str, bool)] =
    &[("1", true), ("0", false), ("true", true), ("false", false), ("on", true), ("off", false)];

/// The largest chunk for which a rank's scratch memory stays within 64 MiB.
const MAX_CHUNK: usize = 4 << 20;

/// Settings for [`init_with`](crate::init_with).
///
/// Each has a method and an environment variable. A method wins over its variable, and an empty
/// variable counts as unset. In values, letter case and spaces don't matter. All settings but the
/// device and the trace must be the same on every rank.
///
/// ```
/// use std::time::Duration;
///
/// let config = allcomm::Config::new().reproducible(true).timeout(Duration::from_secs(600));
/// let world = allcomm::init_with(config)?;
/// # Ok::<(), allcomm::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    host_route: Option<HostRoute>,
    device_route: Option<DeviceRoute>,
    timeout: Option<Option<Duration>>,
    warn_after: Option<Option<Duration>>,
    reproducible: Option<bool>,
    check: Option<bool>,
    stats: Option<bool>,
    trace: Option<PathBuf>,
    chunk_size: Option<usize>,
    device: Option<DeviceChoice>,
}

#[derive(Clone, Debug)]
pub(crate) enum DeviceChoice {
    Ordinal(usize),
    Open(Device),
}

impl Config {
    /// Leaves every setting to its variable, or else its default.
    pub fn new() -> Self {
        Self::default()
    }

    /// `ALLCOMM_HOST_ROUTE`: `auto` (the default), `shm` or `mpi`. A route that can't serve is an
    /// error, never replaced by another.
    pub fn host_route(self, route: HostRoute) -> Self {
        Self { host_route: Some(route), ..self }
    }

    /// `ALLCOMM_DEVICE_ROUTE`: `auto` (the default), `nccl`, `ipc` or `staged`. Naming a route makes
    /// `init` open the GPU, and fail if the route can't serve.
    pub fn device_route(self, route: DeviceRoute) -> Self {
        Self { device_route: Some(route), ..self }
    }

    /// `ALLCOMM_TIMEOUT`: how long to wait for other ranks before giving up, such as `2s`, `10min`
    /// or `none`. The default is 30 minutes.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: Some(timeout.into()), ..self }
    }

    /// `ALLCOMM_WARN_AFTER`: how long to wait for other ranks before naming them on standard
    /// error, or `none`. The default is 60 seconds.
    pub fn warn_after(self, wait: impl Into<Option<Duration>>) -> Self {
        Self { warn_after: Some(wait.into()), ..self }
    }

    /// `ALLCOMM_REPRODUCIBLE=1`: every reduction is a left fold in rank order, so that one rank
    /// count gives the same bits on every route, placement and chunk size.
    pub fn reproducible(self, on: bool) -> Self {
        Self { reproducible: Some(on), ..self }
    }

    /// `ALLCOMM_CHECK=0`: don't compare calls where that takes messages over MPI. In shared memory
    /// the comparison is free, and stays on.
    ///
    /// # Safety
    /// With the check off, all ranks must make matching, valid calls. Otherwise MPI may write past
    /// a buffer or wait until the deadline.
    pub unsafe fn unchecked(self) -> Self {
        Self { check: Some(false), ..self }
    }

    /// `ALLCOMM_CHECK=1`, the default: compare every call, whatever the variable says.
    pub fn checked(self) -> Self {
        Self { check: Some(true), ..self }
    }

    /// `ALLCOMM_STATS=1`: time every call, and print on standard error at exit a table by route, and
    /// the rank that the others waited for most.
    pub fn stats(self, on: bool) -> Self {
        Self { stats: Some(on), ..self }
    }

    /// `ALLCOMM_TRACE`: a file for a timeline of all ranks, which Perfetto opens. It is written at exit,
    /// and a process keeps to the first that it is given.
    pub fn trace(self, path: impl Into<PathBuf>) -> Self {
        Self { trace: Some(path.into()), ..self }
    }

    /// `ALLCOMM_CHUNK_SIZE`: how many bytes a pipeline handles at a time, from 64 B to 4 MiB. By
    /// default each route picks its own, `shm` from the size of the CPU's caches.
    pub fn chunk_size(self, bytes: usize) -> Self {
        Self { chunk_size: Some(bytes), ..self }
    }

    /// `ALLCOMM_DEVICE`: this rank's GPU, which `init` then opens. By default a rank takes its rank
    /// within the node, modulo the number of GPUs that it sees, when it first needs one.
    pub fn device(self, ordinal: usize) -> Self {
        Self { device: Some(DeviceChoice::Ordinal(ordinal)), ..self }
    }

    #[doc(hidden)]
    pub fn open_device(self, device: Device) -> Self {
        Self { device: Some(DeviceChoice::Open(device)), ..self }
    }

    pub(crate) fn resolve(self, lookup: impl Fn(&str) -> Option<String>) -> Result<Settings> {
        let (variables, default) = (Variables(&lookup), Settings::default());
        let wait = |name, given: Option<Option<Duration>>| {
            let parse = |text: &str| {
                if text == "none" { Some(None) } else { parse_duration(text).map(Some) }
            };
            let accepts = "a time above zero, such as 500ms, 2s, 10min or 1h, or none";
            variables.get(name, given, accepts, parse, |wait| *wait != Some(Duration::ZERO))
        };
        let (sizes, ordinals) =
            (format!("a size from 64 B to {}", Bytes(MAX_CHUNK)), "a GPU's number");
        let ordinal = |text: &str| text.parse().ok().map(DeviceChoice::Ordinal);
        Ok(Settings {
            host_route: variables
                .choice("HOST_ROUTE", self.host_route, HOST_ROUTES)?
                .unwrap_or_default(),
            device_route: variables
                .choice("DEVICE_ROUTE", self.device_route, DEVICE_ROUTES)?
                .unwrap_or_default(),
            timeout: wait("TIMEOUT", self.timeout)?.unwrap_or(default.timeout),
            warn_after: wait("WARN_AFTER", self.warn_after)?.unwrap_or(default.warn_after),
            reproducible: variables
                .choice("REPRODUCIBLE", self.reproducible, SWITCH)?
                .unwrap_or(false),
            check: variables.choice("CHECK", self.check, SWITCH)?.unwrap_or(true),
            stats: variables.choice("STATS", self.stats, SWITCH)?.unwrap_or(false),
            trace: self.trace.or_else(|| {
                lookup("ALLCOMM_TRACE").filter(|path| !path.is_empty()).map(Into::into)
            }),
            chunk_size: variables.get(
                "CHUNK_SIZE",
                self.chunk_size,
                &sizes,
                parse_bytes,
                |bytes| (64..=MAX_CHUNK).contains(bytes),
            )?,
            device: variables.get("DEVICE", self.device, ordinals, ordinal, |_| true)?,
        })
    }
}

pub(crate) fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into())
}

/// The variable `ALLCOMM_{name}`, which is on or off.
#[cfg(feature = "cuda")]
pub(crate) fn switch(name: &str) -> Result<Option<bool>> {
    Variables(&environment).choice(name, None, SWITCH)
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn get<T: fmt::Debug>(
        &self,
        name: &str,
        given: Option<T>,
        accepts: &str,
        parse: impl Fn(&str) -> Option<T>,
        allowed: impl Fn(&T) -> bool,
    ) -> Result<Option<T>> {
        let name = format!("ALLCOMM_{name}");
        if let Some(value) = given {
            return match allowed(&value) {
                true => Ok(Some(value)),
                false => Err(Error::invalid(format!(
                    "the Config gives {value:?} for {name}, which accepts {accepts}"
                ))),
            };
        }
        let Some(text) = self.0(&name).filter(|text| !text.trim().is_empty()) else {
            return Ok(None);
        };
        let bad = || Error::invalid(format!("{name} is {text:?}, but accepts {accepts}"));
        parse(&normalize(&text)).filter(allowed).map(Some).ok_or_else(bad)
    }

    fn choice<T: Copy + fmt::Debug>(
        &self,
        name: &str,
        given: Option<T>,
        choices: &[(&str, T)],
    ) -> Result<Option<T>> {
        let words: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        let parse =
            |text: &str| choices.iter().find(|choice| choice.0 == text).map(|choice| choice.1);
        self.get(name, given, &words.join(", "), parse, |_| true)
    }
}

/// A [`Config`] with every gap filled.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub host_route: HostRoute,
    pub device_route: DeviceRoute,
    pub timeout: Option<Duration>,
    pub warn_after: Option<Duration>,
    pub reproducible: bool,
    pub check: bool,
    pub stats: bool,
    pub trace: Option<PathBuf>,
    pub chunk_size: Option<usize>,
    pub device: Option<DeviceChoice>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            host_route: HostRoute::Auto,
            device_route: DeviceRoute::Auto,
            timeout: Some(Duration::from_secs(30 * 60)),
            warn_after: Some(Duration::from_secs(60)),
            reproducible: false,
            check: true,
            stats: false,
            trace: None,
            chunk_size: None,
            device: None,
        }
    }
}

impl Settings {
    pub fn limits(&self) -> Limits {
        Limits { warn_after: self.warn_after, timeout: self.timeout }
    }

    /// The settings that must be equal on all ranks, one `NAME=value` a line.
    pub fn common(&self) -> String {
        fn word<T: PartialEq>(choices: &[(&str, T)], value: T) -> String {
            choices.iter().find(|choice| choice.1 == value).map_or("?", |choice| choice.0).into()
        }
        let wait = |wait: Option<Duration>| wait.map_or("none".into(), |wait| format!("{wait:?}"));
        let lines = [
            ("HOST_ROUTE", word(HOST_ROUTES, self.host_route)),
            ("DEVICE_ROUTE", word(DEVICE_ROUTES, self.device_route)),
            ("TIMEOUT", wait(self.timeout)),
            ("WARN_AFTER", wait(self.warn_after)),
            ("REPRODUCIBLE", word(SWITCH, self.reproducible)),
            ("CHECK", word(SWITCH, self.check)),
            ("STATS", word(SWITCH, self.stats)),
            ("CHUNK_SIZE", self.chunk_size.map_or("auto".into(), |bytes| bytes.to_string())),
        ];
        lines.map(|(name, value)| format!("ALLCOMM_{name}={value}")).join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(config: Config, name: &str, value: &str) -> Result<Settings> {
        config.resolve(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn case_and_spaces_do_not_matter() {
        let set = |name, value| with(Config::new(), name, value).unwrap();
        assert_eq!(set("ALLCOMM_HOST_ROUTE", " Shm ").host_route, HostRoute::Shm);
        assert_eq!(set("ALLCOMM_TIMEOUT", "10 MIN").timeout, Some(Duration::from_secs(600)));
        assert_eq!(set("ALLCOMM_TIMEOUT", "None").timeout, None);
        assert_eq!(set("ALLCOMM_TIMEOUT", " ").timeout, Some(Duration::from_secs(1800)));
        assert_eq!(set("ALLCOMM_CHUNK_SIZE", "1 kib").chunk_size, Some(1024));
        assert!(set("ALLCOMM_REPRODUCIBLE", "1").reproducible);
    }

    #[test]
    fn a_method_wins_over_its_variable() {
        let settings = with(Config::new().host_route(HostRoute::Mpi), "ALLCOMM_HOST_ROUTE", "shm");
        assert_eq!(settings.unwrap().host_route, HostRoute::Mpi);
    }

    #[test]
    fn a_bad_value_names_the_variable_and_what_it_accepts() {
        for (name, value, accepts) in [
            ("ALLCOMM_HOST_ROUTE", "fast", "auto, shm, mpi"),
            ("ALLCOMM_TIMEOUT", "5", "10min"),
            ("ALLCOMM_TIMEOUT", "0s", "above zero"),
            ("ALLCOMM_STATS", "2", "1, 0"),
            ("ALLCOMM_CHUNK_SIZE", "1GiB", "4 MiB"),
            ("ALLCOMM_DEVICE", "-1", "number"),
        ] {
            let error = with(Config::new(), name, value).unwrap_err().to_string();
            assert!(
                error.contains(name) && error.contains(value) && error.contains(accepts),
                "{error}"
            );
        }
        assert!(Config::new().chunk_size(0).resolve(|_| None).is_err());
    }
}
