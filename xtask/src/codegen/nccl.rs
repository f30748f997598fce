//! Generates the NCCL declarations from the header in NVIDIA's wheel.

use std::fs;

use super::tools::{declarations, update, wheel};
use crate::cargo;
use crate::process::Result;

const VERSION: &str = "2.28.3";

/// Loading fails unless the library has every one, so list only those in use.
const FUNCTIONS: [&str; 18] = [
    "ncclGetVersion",
    "ncclGetUniqueId",
    "ncclCommInitRank",
    "ncclCommFinalize",
    "ncclCommDestroy",
    "ncclCommAbort",
    "ncclCommGetAsyncError",
    "ncclGetErrorString",
    "ncclGetLastError",
    "ncclAllReduce",
    "ncclReduce",
    "ncclReduceScatter",
    "ncclAllGather",
    "ncclBroadcast",
    "ncclSend",
    "ncclRecv",
    "ncclGroupStart",
    "ncclGroupEnd",
];

/// The name and the text of each header that stands in for one that nccl.h takes from the CUDA toolkit.
const STUBS: [(&str, &str); 2] =
    [("cuda_runtime.h", "#include <stddef.h>\ntypedef void *cudaStream_t;\n"), ("cuda_fp16.h", "")];

pub fn generate() -> Result {
    let include = wheel("nvidia-nccl-cu13", VERSION)?.join("nvidia/nccl/include");
    for (name, text) in STUBS {
        fs::write(include.join(name), text)?;
    }
    let bindings = declarations("Nccl")?
        .header(include.join("nccl.h").to_string_lossy())
        .clang_arg(format!("-I{}", include.display()))
        .allowlist_function(FUNCTIONS.join("|"))
        .generate()?;
    // The simulated GPU fills a table with functions of its own.
    let bindings = bindings.to_string().replacen("    __library:", "    pub __library:", 1);
    let text = format!(
        "//! Declarations of NCCL {VERSION}, made by `cargo xtask codegen`. Do not edit.\n\n{bindings}"
    );
    update(&cargo::root().join("crates/nccl-sys/src/bindings.rs"), &text)
}
