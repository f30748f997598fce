//! `codegen`: remakes the committed files that come from other projects' headers and tools. It needs pip, but no GPU.

#[cfg(feature = "bindgen")]
mod cuda;
#[cfg(feature = "bindgen")]
mod nccl;
mod ptx;
mod tools;
#[cfg(feature = "bindgen")]
mod ucx;

use clap::ValueEnum;

use crate::process::Result;

/// What can be regenerated: the bindings of a library, or the PTX of the kernels.
#[derive(Clone, Copy, ValueEnum)]
pub enum Output {
    Cuda,
    Nccl,
    Ucx,
    Ptx,
}

pub fn run(only: Option<Output>) -> Result {
    match only {
        Some(output) => generate(output),
        None => Output::value_variants().iter().try_for_each(|&output| generate(output)),
    }
}

#[cfg(feature = "bindgen")]
fn generate(output: Output) -> Result {
    match output {
        Output::Cuda => cuda::generate(),
        Output::Nccl => nccl::generate(),
        Output::Ucx => ucx::generate(),
        Output::Ptx => ptx::generate(),
    }
}

/// Without bindgen, this has another build of this program make the bindings.
#[cfg(not(feature = "bindgen"))]
fn generate(output: Output) -> Result {
    if let Output::Ptx = output {
        return ptx::generate();
    }
    let word = output.to_possible_value().expect("every output has a name");
    let mut again = crate::cargo::command("run");
    again.args(["-p", "xtask", "--features", "bindgen", "--", "codegen", word.get_name()]);
    crate::process::execute(&mut again)
}
