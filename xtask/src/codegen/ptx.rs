//! Compiles each `.cu` file under `crates/` to the `.ptx` beside it, with NVRTC.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::{fs, ptr};

use libloading::Library;

use super::tools::{files, update, wheel};
use crate::cargo;
use crate::process::Result;

/// A driver refuses PTX from a newer toolkit, so this is the oldest of CUDA 12.
const VERSION: &str = "12.0.140";

/// A fused multiply-add rounds once where the CPU rounds twice, and routes must agree to the bit.
const OPTIONS: [&CStr; 3] = [c"--gpu-architecture=compute_60", c"--std=c++17", c"--fmad=false"];

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetText = unsafe extern "C" fn(Program, *mut c_char) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

pub fn generate() -> Result {
    let folder = wheel("nvidia-cuda-nvrtc-cu12", VERSION)?.join("nvidia/cuda_nvrtc/lib");
    // NVRTC opens its built-ins by name, which finds them only if they are already loaded.
    // SAFETY: loading runs the library's initialisers, which have no preconditions.
    let _builtins = unsafe { Library::new(folder.join("libnvrtc-builtins.so.12.0")) }?;
    // SAFETY: loading runs the library's initialisers, which have no preconditions.
    let nvrtc = unsafe { Library::new(folder.join("libnvrtc.so.12")) }?;
    for source in files(&cargo::root().join("crates"), "cu")? {
        update(&source.with_extension("ptx"), &compile(&nvrtc, &source)?)?;
    }
    Ok(())
}

fn compile(nvrtc: &Library, path: &Path) -> Result<String> {
    let source = CString::new(fs::read(path)?)?;
    // The name is relative, so that the output is the same in every checkout.
    let name = path.strip_prefix(cargo::root())?.display().to_string();
    let c_name = CString::new(name.as_str())?;
    let includes = CString::new(format!("-I{}", path.with_file_name("").display()))?;
    let options = Vec::from_iter(OPTIONS.into_iter().chain([&*includes]).map(CStr::as_ptr));
    let mut program = ptr::null_mut();
    // SAFETY: the signatures are those of nvrtc.h, every string ends in a zero and outlives the
    // program, and the program is used only between its creation and its destruction.
    unsafe {
        let create = nvrtc.get::<Create>("nvrtcCreateProgram")?;
        let compile = nvrtc.get::<Compile>("nvrtcCompileProgram")?;
        let destroy = nvrtc.get::<Destroy>("nvrtcDestroyProgram")?;
        check(create(&mut program, source.as_ptr(), c_name.as_ptr(), 0, ptr::null(), ptr::null()))?;
        let code = compile(program, options.len() as c_int, options.as_ptr());
        let log = text(nvrtc, program, "ProgramLog");
        let ptx = text(nvrtc, program, "PTX");
        destroy(&mut program);
        eprint!("{}", log?);
        check(code).map_err(|error| format!("{name} does not compile: {error}"))?;
        ptx
    }
}

/// Reads one of a program's texts, through `nvrtcGet{what}Size` and `nvrtcGet{what}`.
///
/// # Safety
///
/// `program` is a live program of `nvrtc`, and `what` is `ProgramLog` or `PTX`.
unsafe fn text(nvrtc: &Library, program: Program, what: &str) -> Result<String> {
    let mut size = 0;
    // SAFETY: both pairs of functions have these signatures, and the buffer has the size asked for.
    let bytes = unsafe {
        check(nvrtc.get::<GetSize>(format!("nvrtcGet{what}Size"))?(program, &mut size))?;
        let mut bytes = vec![0_u8; size + 1];
        check(nvrtc.get::<GetText>(format!("nvrtcGet{what}"))?(
            program,
            bytes.as_mut_ptr().cast(),
        ))?;
        bytes
    };
    Ok(CStr::from_bytes_until_nul(&bytes)?.to_string_lossy().into_owned())
}

fn check(code: c_int) -> Result {
    if code == 0 { Ok(()) } else { Err(format!("NVRTC error {code}").into()) }
}
