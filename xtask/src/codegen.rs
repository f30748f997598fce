//! `codegen`: remakes the committed files that come from other projects' headers and tools. It needs pip, but no GPU.

#[cfg(feature = "bindgen")]
mod cuda;
#[cfg(feature = "bindgen")]
mod nccl;
mod ptx;
mod tools;
#[cfg(feature = "bindgen")]
mod ucx;

use crate::process::Result;
use crate::setup;
use crate::usage::unknown;

pub fn run(what: &[&str]) -> Result {
    match what {
        [] => ["cuda", "nccl", "ucx", "ptx"].iter().try_for_each(|&what| run(&[what])),
        [library @ ("cuda" | "nccl" | "ucx")] => bindings(library),
        ["ptx"] => ptx::generate(),
        _ => Err(unknown(what)),
    }
}

fn bindings(library: &str) -> Result {
    setup::libclang()?;
    #[cfg(feature = "bindgen")]
    return match library {
        "cuda" => cuda::generate(),
        "nccl" => nccl::generate(),
        _ => ucx::generate(),
    };
    #[cfg(not(feature = "bindgen"))]
    crate::process::execute(
        crate::cargo::command("run")
            .args("-p xtask --features bindgen -- codegen".split(' '))
            .arg(library),
    )
}
