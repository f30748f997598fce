//! Generates the UCX declarations from the system's headers, which should be of the oldest UCX supported.

use super::tools::{declarations, update};
use crate::cargo;
use crate::process::Result;
use crate::system::{self, Need};

const HEADER: &str = "/usr/include/ucp/api/ucp.h";

/// This one declares the function that stops UCX from watching a socket.
const ASYNC_HEADER: &str = "/usr/include/ucs/async/async_fwd.h";

/// Loading fails unless the library has every one, so list only those in use.
const FUNCTIONS: &str = "ucp_(config_(read|modify|release)|init_version|cleanup|context_query|lib_query\
    |get_version_string|worker_(create|destroy|progress|arm|get_efd|get_address|release_address)\
    |ep_(create|close_nbx|flush_nbx|print_info)\
    |tag_(send_nbx|send_sync_nbx|recv_nbx|recv_request_test|probe_nb|msg_recv_nbx)\
    |request_(check_status|cancel|free))|ucs_(status_string|async_modify_handler)";

const TYPES: &str = "ucp_(params_field|feature|context_attr_field|lib_attr_field|worker_params_field\
    |op_attr_t|ep_params_field|ep_close_flags_t)";

pub fn generate() -> Result {
    if !std::path::Path::new(HEADER).exists() {
        system::install(&[Need::UcxHeaders])?;
    }
    let bindings = declarations("Ucp")?
        .header(HEADER)
        .header(ASYNC_HEADER)
        .allowlist_function(FUNCTIONS)
        .allowlist_type(TYPES)
        .allowlist_var("UCP_API_M(AJ|IN)OR")
        .blocklist_type("FILE|_IO_.*|__off(64)?_t")
        .raw_line("use libc::FILE;")
        .derive_default(true)
        .derive_debug(false)
        .generate()?;
    let text = format!(
        "//! Declarations of UCX, made by `cargo xtask codegen`. Do not edit.\n\n{bindings}"
    );
    update(&cargo::root().join("crates/ucx-sys/src/bindings.rs"), &text)
}
