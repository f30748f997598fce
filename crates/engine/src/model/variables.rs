//! Reading the environment's `ALLCOMM_*` variables.

use std::fmt;

use allcomm_types::units::normalize;
use allcomm_types::{Error, Result};

const PREFIX: &str = "ALLCOMM_";

/// Those of all the crates.
const KNOWN: &[&str] = &[
    "CHUNK_SIZE",
    "CUDA_AWARE",
    "DEVICE",
    "DEVICE_ROUTE",
    "HOST_ROUTE",
    "POOL_SIZE",
    "REPRODUCIBLE",
    "STATS",
    "STORE",
    "TAKE_OVER",
    "THREAD_LEVEL",
    "TIMEOUT",
    "TRACE",
    "UNRECEIVED_LIMIT",
    "WARN_AFTER",
];

pub(crate) const SWITCH: &[(&str, bool)] =
    &[("1", true), ("0", false), ("true", true), ("false", false), ("on", true), ("off", false)];

pub(crate) fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into())
}

/// The warning for a variable that looks like one of ours, and isn't.
pub(crate) fn misspelt(name: &str) -> Option<String> {
    let upper = name.to_uppercase();
    let rest = upper.strip_prefix(PREFIX).filter(|rest| upper != name || !KNOWN.contains(rest))?;
    let likeness = |known: &str| strsim::jaro_winkler(known, rest);
    let nearest = KNOWN.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some(format!("{name} is not a setting, and is ignored; the nearest is {PREFIX}{nearest}"))
}

/// The variables, through a function that looks one up.
pub(crate) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub fn get<T: fmt::Debug>(
        &self,
        name: &str,
        given: Option<T>,
        accepts: &str,
        parse: impl Fn(&str) -> Option<T>,
        allowed: impl Fn(&T) -> bool,
    ) -> Result<Option<T>> {
        let name = format!("{PREFIX}{name}");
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

    pub fn choice<T: Copy + fmt::Debug>(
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

#[test]
fn an_unknown_name_gets_the_nearest() {
    for (name, nearest) in [
        ("ALLCOMM_TIMOUT", "TIMEOUT"),
        ("allcomm_stats", "STATS"),
        ("ALLCOMM_HOSTROUTE", "HOST_ROUTE"),
    ] {
        assert!(misspelt(name).unwrap().ends_with(&format!("ALLCOMM_{nearest}")));
    }
    assert_eq!([misspelt("ALLCOMM_TIMEOUT"), misspelt("PATH")], [None, None]);
}
