//! Which library is taken for the driver, among fakes that are built here.

use std::fs;
use std::process::Command;

use allcomm_device::{Device, gpu_holding};
use allcomm_launch::TempFolder;
use allcomm_types::ErrorKind;

use crate::own_process::run_again;

const BINDINGS: &str = include_str!("../../../cuda-sys/src/bindings.rs");

/// C for a library whose functions all return `code`, except those that `own` defines.
fn library(code: u32, own: &str) -> String {
    let names = BINDINGS.split("pub unsafe fn ").filter_map(|rest| Some(rest.split_once('(')?.0));
    let others = names.filter(|name| name.starts_with("cu") && !own.contains(&format!("{name}(")));
    others.fold(own.to_owned(), |text, name| format!("{text}\nint {name}() {{ return {code}; }}"))
}

/// Three GPUs, of which number 2 holds every address.
fn driver() -> String {
    let own = "int cuDeviceGetCount(int *count) { *count = 3; return 0; }
        int cuPointerGetAttributes(unsigned count, int *asked, int **answers, long address) {
            *answers[0] = *answers[1] = 2;
            return 0;
        }";
    library(0, own)
}

fn stub() -> String {
    library(allcomm_cuda_sys::CUDA_ERROR_STUB_LIBRARY, "")
}

/// Runs the calling test again with these libraries first on the search path, and there runs `body`.
fn with_libraries(libraries: &[(&str, String)], body: impl FnOnce()) {
    if std::env::var_os("FAKE_DRIVERS").is_some() {
        return body();
    }
    let folder = TempFolder::new().unwrap();
    for (name, text) in libraries {
        fs::write(folder.path().join("fake.c"), text).unwrap();
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "fake.c", "-o", name]);
        assert!(compile.current_dir(folder.path()).status().unwrap().success());
    }
    run_again(&[("FAKE_DRIVERS", "1".as_ref()), ("LD_LIBRARY_PATH", folder.path().as_ref())]);
}

/// Loads the driver as a program does that starts it by itself.
fn load_as_a_program() -> *mut libc::c_void {
    // SAFETY: the fakes have no initialisers.
    let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null());
    library
}

#[track_caller]
fn unavailable(words: &str) {
    let error = Device::open(0).unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains(words), "{error}");
}

#[test]
fn a_stub_beside_the_driver_is_passed_over() {
    with_libraries(&[("libcuda.so", stub()), ("libcuda.so.1", driver())], || {
        assert!(gpu_holding().is_none());
        load_as_a_program();
        assert_eq!(gpu_holding().unwrap()(&0), Some(2));
        assert_eq!(Device::count().unwrap(), 3);
    });
}

#[test]
fn a_stub_in_the_drivers_place_is_named() {
    with_libraries(&[("libcuda.so.1", stub())], || {
        unavailable("toolkit's stub (CUDA error 34)");
        assert_eq!(gpu_holding().unwrap()(&0), None);
    });
}

#[test]
fn a_missing_function_is_an_error() {
    with_libraries(&[("libcuda.so.1", "int cuInit() { return 0; }".into())], || {
        load_as_a_program();
        assert!(gpu_holding().is_none());
        unavailable("undefined symbol: cu");
    });
}

#[test]
fn a_code_from_a_newer_driver_is_reported() {
    with_libraries(&[("libcuda.so.1", library(12345, ""))], || unavailable("CUDA error 12345"));
}

#[test]
fn a_child_can_start_the_driver_only_if_its_parent_has_not() {
    with_libraries(&[("libcuda.so.1", driver())], || {
        let opens_in_a_child = || {
            let mut status = 0;
            // SAFETY: no other thread is at work, and the child never returns to the harness.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::_exit(Device::open(0).is_err().into());
                }
                assert_eq!(libc::waitpid(child, &mut status, 0), child);
            }
            assert!(libc::WIFEXITED(status));
            status == 0
        };
        assert!(opens_in_a_child());
        Device::open(0).unwrap();
        assert!(!opens_in_a_child());
    });
}
