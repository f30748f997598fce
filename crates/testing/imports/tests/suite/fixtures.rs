//! Small crates with known faults, which show that the checks can fail.

use std::fs;

use allcomm_imports::Imports;

const LAYERS: &[&str] = &["low", "high"];

/// A crate in which `high/top.rs` imports `low.rs`, whose text is given.
fn with_low(low: &str) -> Imports {
    read(&[
        ("lib.rs", "mod low; mod high; pub use high::Renamed as Public;"),
        ("low.rs", low),
        ("high/mod.rs", "pub mod top; pub use top::{N, Top as Renamed, top};"),
        (
            "high/top.rs",
            "use crate::low::Low; pub struct Top; pub fn top() {} pub const N: u8 = 0; make!(Made);",
        ),
    ])
}

fn read(files: &[(&str, &str)]) -> Imports {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    Imports::read(&folder.path().join("lib.rs"))
}

#[test]
fn every_way_to_name_an_item_is_an_import_of_its_definition() {
    for (low, path) in [
        ("use crate::high::top::Top;", "crate::high::top::Top"),
        ("use super::high::Renamed;", "super::high::Renamed"),
        ("pub use crate::Public;", "crate::Public"),
        ("use crate::high::N;", "crate::high::N"),
        ("use crate::high::top::*;", "crate::high::top::*"),
        ("use crate::high::top::Made;", "crate::high::top::Made"),
        ("use crate::high::{self as up}; fn f() { up::top() }", "up::top"),
        ("fn f() { use crate::{high::{top::Top as _}}; }", "crate::high::top::Top"),
        ("fn f(_: Vec<crate::Public>) {}", "crate::Public"),
        ("fn f() { crate::Public::new(); }", "crate::Public::new"),
        ("fn f() { assert!([crate::high::N] == [0]); }", "crate::high::N"),
        ("macro_rules! m { () => { $crate::high::N } }", "crate::high::N"),
        ("#[arg(default = crate::high::N)] struct S;", "crate::high::N"),
        ("mod inner { use super::super::Public; }", "super::super::Public"),
        ("#[cfg(not(test))] use crate::Public;", "crate::Public"),
        ("#[cfg(any(test, unix))] use crate::Public;", "crate::Public"),
    ] {
        let imports = with_low(low);
        let up = format!("low.rs imports high/top.rs ({path})");
        let cycle = format!("high/top.rs imports low.rs (crate::low::Low); {up}");
        assert_eq!((imports.upward(LAYERS), imports.cycles()), (vec![up], vec![cycle]), "{low}");
    }
}

#[test]
fn tests_comments_and_other_crates_are_no_imports() {
    for low in [
        "#[cfg(test)] mod tests { use crate::Public; }",
        "#[cfg(all(test, unix))] use crate::Public;",
        "#[test] fn f() { crate::high::top() }",
        "impl Low { #[cfg(test)] fn f(_: crate::Public) {} }",
        "/// See [`crate::Public`].\nconst S: &str = \"crate::Public\";",
        "use high::top::Top; fn f() { ::high::top() }",
        "pub(in crate::low) fn f() {} pub(super) fn g() {}",
    ] {
        let imports = with_low(low);
        assert_eq!((imports.upward(LAYERS), imports.cycles()), (vec![], vec![]), "{low}");
    }
}

#[test]
fn a_cycle_inside_one_layer_is_told_once() {
    let imports = read(&[
        ("lib.rs", "mod low;"),
        ("low.rs", "mod a; mod b; mod c; use a::A;"),
        ("low/a.rs", "pub struct A(super::b::B);"),
        ("low/b.rs", "pub struct B(super::c::C);"),
        ("low/c.rs", "pub struct C(Box<super::A>);"),
    ]);
    let cycle = "low/a.rs imports low/b.rs (super::b::B); low/b.rs imports low/c.rs (super::c::C); \
                 low/c.rs imports low/a.rs (super::A)";
    assert_eq!((imports.upward(LAYERS), imports.cycles()), (vec![], vec![cycle.into()]));
}

#[test]
fn globs_that_lead_in_a_circle_are_a_cycle() {
    let a = "pub use crate::b::*; fn f() { Vec::new() }";
    let b = "pub use crate::a::*;";
    assert_eq!(read(&[("lib.rs", "mod a; mod b;"), ("a.rs", a), ("b.rs", b)]).cycles().len(), 1);
}

#[test]
fn the_root_is_above_all_layers_and_every_other_file_is_in_one() {
    let root = "mod low; mod stray; struct Root;";
    let imports = read(&[("lib.rs", root), ("low.rs", "use crate::Root;"), ("stray.rs", "")]);
    let stray = r#"stray.rs is in none of the layers ["low", "high"]"#;
    assert_eq!(imports.upward(LAYERS), ["low.rs imports lib.rs (crate::Root)", stray]);
}
