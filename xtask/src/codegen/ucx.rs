//! Generates the UCX declarations from the system's headers, which should be of the oldest UCX supported.

use super::tools::{declarations, update};
use crate::cargo;
use crate::process::Result;
use crate::system::{self, Need};

const HEADER: &str = "/usr/include/ucp/api/ucp.h";

/// Loading fails unless the library has every one, so list only those in use.
const FUNCTIONS: &str = "ucp_(config_(read|modify|release)|init_version|context_query|get_version_string\
    |worker_(create|destroy|progress|arm|get_efd)|listener_(create|destroy|query|reject)\
    |ep_(create|close_nbx|flush_nbx)|tag_(send_nbx|send_sync_nbx|recv_nbx|recv_request_test)\
    |request_(check_status|cancel|free))|ucs_status_string";

const TYPES: &str = "ucp_(params_field|feature|context_attr_field|worker_params_field|op_attr_t\
    |listener_params_field|listener_attr_field|ep_params_field|ep_params_flags_field|ep_close_flags_t)";

pub fn generate() -> Result {
    if !std::path::Path::new(HEADER).exists() {
        system::install(&[Need::UcxHeaders])?;
    }
    let bindings = declarations("Ucp")?
        .header(HEADER)
        .allowlist_function(FUNCTIONS)
        .allowlist_type(TYPES)
        .allowlist_var("UCP_API_M(AJ|IN)OR")
        .derive_default(true)
        .derive_debug(false)
        .generate()?;
    let text = format!(
        "//! Declarations of UCX, made by `cargo xtask codegen`. Do not edit.\n\n{bindings}"
    );
    update(&cargo::root().join("crates/ucx/src/sys/bindings.rs"), &text)
}
