//! Generates the NCCL declarations from the header in NVIDIA's wheel.

use std::fs;

use bindgen::{EnumVariation, RustEdition, RustTarget};

use super::{update, wheel};
use crate::{Result, cargo};

const VERSION: &str = "2.28.3";

/// Loading fails unless the library has every one, so list only those in use.
const FUNCTIONS: [&str; 17] = [
    "ncclGetVersion",
    "ncclGetUniqueId",
    "ncclCommInitRank",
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

/// All that nccl.h takes from the CUDA toolkit.
const STUBS: [(&str, &str); 2] =
    [("cuda_runtime.h", "#include <stddef.h>\ntypedef void *cudaStream_t;\n"), ("cuda_fp16.h", "")];

pub fn generate() -> Result {
    let include = wheel("nvidia-nccl-cu13", VERSION)?.join("nvidia/nccl/include");
    for (name, text) in STUBS {
        fs::write(include.join(name), text)?;
    }
    let bindings = bindgen::builder()
        .header(include.join("nccl.h").to_string_lossy())
        .clang_arg(format!("-I{}", include.display()))
        .allowlist_function(FUNCTIONS.join("|"))
        .dynamic_library_name("Nccl")
        .dynamic_link_require_all(true)
        .default_enum_style(EnumVariation::Consts)
        .prepend_enum_name(false)
        .generate_comments(false)
        .disable_header_comment()
        .layout_tests(false)
        .ctypes_prefix("::std::ffi")
        .rust_target(env!("CARGO_PKG_RUST_VERSION").parse::<RustTarget>()?)
        .rust_edition(RustEdition::Edition2024)
        .wrap_unsafe_ops(true)
        .rustfmt_configuration_file(Some(cargo::root().join("rustfmt.toml")))
        .generate()?;
    let text = format!(
        "//! Declarations of NCCL {VERSION}, made by `cargo xtask codegen`. Do not edit.\n\n{bindings}"
    );
    update(&cargo::root().join("crates/nccl-sys/src/bindings.rs"), &text)
}
