//! `bench`: a bundle with the peers in it, and the whole comparison from there.

use std::process::Command;

use crate::bundle;
use crate::cargo::{self, Workspace};
use crate::process::{Result, execute};

pub fn run(options: &[String]) -> Result {
    bundle::run(&bundle::Options { peers: true })?;
    let results = Workspace::read()?.target_dir.join("results");
    let mut compare = Command::new(cargo::root().join("bundle/compare"));
    if !options.iter().any(|option| option.starts_with("--out")) {
        compare.arg("--out").arg(results);
    }
    execute(compare.args(options))
}
