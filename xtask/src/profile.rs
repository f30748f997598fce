//! `profile`: builds the `allcomm` program, and launches its subcommand of that name.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Parser;

use crate::cargo::{self, Kind, Workspace};
use crate::process::Result;
use crate::{machine, setup};

const DEADLINE: Duration = Duration::from_secs(3600);

#[derive(Parser)]
#[command(bin_name = "cargo xtask profile", no_binary_name = true, args_override_self = true)]
pub struct Options {
    /// The ranks to launch
    #[arg(long, value_name = "N", default_value = "2")]
    ranks: NonZeroUsize,
    /// The network namespaces to spread them over, as root
    #[arg(long, value_name = "N", default_value = "1")]
    nodes: NonZeroUsize,
    /// The options of `allcomm profile`
    #[arg(allow_hyphen_values = true, value_name = "OPTIONS")]
    passed_on: Vec<String>,
}

impl Options {
    /// Takes back `--ranks` and `--nodes`, if they came after an option that is passed on. Clap
    /// passes on everything from the first of those.
    fn sorted(self) -> Self {
        let mut own = vec![format!("--ranks={}", self.ranks), format!("--nodes={}", self.nodes)];
        let mut passed_on = Vec::new();
        let mut words = self.passed_on.into_iter();
        while let Some(word) = words.next() {
            if word == "--ranks" || word == "--nodes" {
                own.push(word);
                own.extend(words.next());
            } else {
                passed_on.push(word);
            }
        }
        Self { passed_on, ..Self::parse_from(own) }
    }
}

pub fn run(options: Options) -> Result {
    let options = options.sorted();
    let ranks = options.ranks.get();
    let nodes = options.nodes.get();
    if nodes > ranks {
        return Err(format!("{ranks} rank(s) can't fill {nodes} nodes").into());
    }
    let mpi = setup::prepare(None)?;
    let workspace = Workspace::read()?;
    let mut job = mpi.job(ranks).deadline(DEADLINE);
    if nodes > 1 {
        machine::hosts(mpi.flavor())
            .map_err(|why| format!("--nodes needs network namespaces: {why}"))?;
        job = job.hosts(&Vec::from_iter((0..ranks).map(|rank| rank * nodes / ranks)));
    }
    let target = workspace.target("allcomm-cli", Kind::Binary, "allcomm")?;
    let programs = cargo::build_release(mpi.cargo("build").args(cargo::EVERYTHING), &[target])?;
    let mut arguments = vec!["profile"];
    arguments.extend(options.passed_on.iter().map(String::as_str));
    let status = job.status(&programs[0], &arguments)?;
    if status.success() { Ok(()) } else { Err(format!("the job failed ({status})").into()) }
}

#[test]
fn our_options_may_come_among_those_that_are_passed_on() {
    let options = Options::parse_from("--ranks 4 --shape 3x3 --nodes 2 --dtype f64".split(' '));
    let options = options.sorted();
    assert_eq!([options.ranks.get(), options.nodes.get()], [4, 2]);
    assert_eq!(options.passed_on, ["--shape", "3x3", "--dtype", "f64"]);
}
