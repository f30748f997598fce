//! The host's InfiniBand and RoCE ports, as the kernel lists them.

use std::fs;
use std::path::Path;

const DEVICES: &str = "/sys/class/infiniband";

/// The ports that are up, under the names that UCX has for them, such as `mlx5_0:1`.
pub fn active_ports() -> Vec<String> {
    active_ports_in(Path::new(DEVICES))
}

fn active_ports_in(devices: &Path) -> Vec<String> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::new();
    for device in entries(devices) {
        for port in entries(&device.path().join("ports")) {
            let state = fs::read_to_string(port.path().join("state")).unwrap_or_default();
            if state.trim_end().ends_with(": ACTIVE") {
                names.push(format!(
                    "{}:{}",
                    device.file_name().display(),
                    port.file_name().display()
                ));
            }
        }
    }
    names.sort();
    names
}

#[test]
fn only_ports_that_are_up_are_listed() {
    let devices = tempfile::tempdir().unwrap();
    for (port, state) in [("mlx5_1/ports/2", "4: ACTIVE\n"), ("mlx5_0/ports/1", "1: DOWN\n")] {
        fs::create_dir_all(devices.path().join(port)).unwrap();
        fs::write(devices.path().join(port).join("state"), state).unwrap();
    }
    assert_eq!(active_ports_in(devices.path()), ["mlx5_1:2"]);
    assert!(active_ports_in(&devices.path().join("absent")).is_empty());
}
