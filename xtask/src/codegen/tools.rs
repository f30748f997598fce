//! What the generators share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cargo::{self, Workspace};
use crate::process::{Result, capture, execute};

/// A generator with the settings for any `library` that is loaded at run time.
#[cfg(feature = "bindgen")]
pub fn declarations(library: &str) -> Result<bindgen::Builder> {
    use bindgen::{EnumVariation, RustEdition, RustTarget};
    crate::setup::libclang()?;
    Ok(bindgen::builder()
        .dynamic_library_name(library)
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
        .rustfmt_configuration_file(Some(cargo::root().join("rustfmt.toml"))))
}

/// Downloads and unpacks a Python wheel under the target folder, once, and returns where it lies.
pub fn wheel(name: &str, version: &str) -> Result<PathBuf> {
    let folder = Workspace::read()?.target_dir.join(format!("wheels/{name}-{version}"));
    let partial = folder.join("partial");
    let unpacked = folder.join("unpacked");
    if unpacked.exists() {
        return Ok(unpacked);
    }
    let mut download = Command::new("python3");
    download.args(["-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest"]);
    execute(download.arg(&folder).arg(format!("{name}=={version}")))?;
    let wheel = files(&folder, "whl")?.pop().ok_or("pip left no wheel")?;
    capture(Command::new("python3").args(["-m", "zipfile", "-e"]).arg(&wheel).arg(&partial))?;
    fs::rename(partial, &unpacked)?;
    fs::remove_file(wheel)?;
    Ok(unpacked)
}

/// The files with one extension anywhere under `folder`, sorted.
pub fn files(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path, extension)?);
        } else if path.extension().is_some_and(|own| own == extension) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

/// Writes a generated file. One that is up to date is left alone, so that nothing rebuilds.
pub fn update(path: &Path, text: &str) -> Result {
    let shown = path.strip_prefix(cargo::root()).unwrap_or(path).display();
    if fs::read_to_string(path).is_ok_and(|old| old == text) {
        eprintln!("{shown} is up to date");
    } else {
        fs::write(path, text)?;
        eprintln!("wrote {shown}");
    }
    Ok(())
}
