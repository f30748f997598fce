//! The graph of imports between files, and the two faults that it can have.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use crate::modules::{self, Segments};
use crate::resolve::{Resolver, Target};

/// The imports inside one crate. Files are named from the folder of its root.
pub struct Imports {
    /// For each file, the others that it imports, each with one path by which it does.
    edges: BTreeMap<String, BTreeMap<String, String>>,
}

impl Imports {
    /// Reads the crate whose root is the file `root`.
    ///
    /// # Panics
    ///
    /// If one of its files can't be read or parsed.
    pub fn read(root: &Path) -> Self {
        let modules = modules::read(root);
        let folder = root.with_file_name("");
        let file_of = |module: &Segments| {
            let file = modules[module].file.strip_prefix(&folder);
            file.expect("modules lie below the root").display().to_string()
        };
        let mut resolver = Resolver::new(&modules);
        let mut edges = BTreeMap::new();
        for (from, module) in &modules {
            let imported: &mut BTreeMap<_, _> = edges.entry(file_of(from)).or_default();
            let mut add = |to, path: String| {
                if file_of(&to) != file_of(from) {
                    imported.entry(file_of(&to)).or_insert(path);
                }
            };
            // Naming a module imports nothing yet, unless a glob takes all that is in it.
            for path in module.uses.iter().map(|(_, path)| path).chain(&module.paths) {
                for target in resolver.resolve(from, path) {
                    if let Target::ItemIn(to) = target {
                        add(to, path.join("::"));
                    }
                }
            }
            for path in &module.globs {
                for target in resolver.resolve(from, path) {
                    if let Target::ItemIn(to) | Target::Module(to) = target {
                        add(to, path.join("::") + "::*");
                    }
                }
            }
            for name in &module.calls {
                if let Some(Target::ItemIn(to)) = resolver.macro_in_scope(from, name) {
                    add(to, format!("{name}!"));
                }
            }
        }
        Self { edges }
    }

    /// Describes the shortest cycle through each file that lies on one.
    pub fn cycles(&self) -> Vec<String> {
        let cycles =
            self.edges.keys().filter_map(|file| self.shortest_cycle(file)).map(|mut cycle| {
                // The same cycle is found from each of its files.
                let first = (0..cycle.len()).min_by_key(|&index| cycle[index]).unwrap_or(0);
                cycle.rotate_left(first);
                cycle
            });
        let describe = |cycle: Vec<&str>| {
            let steps = cycle.iter().zip(cycle.iter().cycle().skip(1));
            Vec::from_iter(steps.map(|(from, to)| self.describe(from, to))).join("; ")
        };
        BTreeSet::from_iter(cycles).into_iter().map(describe).collect()
    }

    /// Describes each import of a higher layer by a lower one, and each file that is in no layer.
    ///
    /// The `layers` are the modules of the root, from the lowest. The root lies above them all.
    pub fn upward(&self, layers: &[&str]) -> Vec<String> {
        let height = |file: &str| match file.split(['/', '.']).next() {
            Some("lib" | "main") => Some(layers.len()),
            top => layers.iter().position(|&layer| Some(layer) == top),
        };
        let mut faults = Vec::new();
        for (from, imported) in &self.edges {
            let Some(own) = height(from) else {
                faults.push(format!("{from} is in none of the layers {layers:?}"));
                continue;
            };
            let higher = imported.keys().filter(|to| height(to) > Some(own));
            faults.extend(higher.map(|to| self.describe(from, to)));
        }
        faults
    }

    fn describe(&self, from: &str, to: &str) -> String {
        format!("{from} imports {to} ({})", self.edges[from][to])
    }

    fn shortest_cycle<'a>(&'a self, start: &'a str) -> Option<Vec<&'a str>> {
        let mut walks = VecDeque::from([vec![start]]);
        let mut seen = BTreeSet::new();
        while let Some(walk) = walks.pop_front() {
            for next in self.edges[*walk.last()?].keys() {
                if next == start {
                    return Some(walk);
                } else if seen.insert(next) {
                    walks.push_back([&walk[..], &[next]].concat());
                }
            }
        }
        None
    }
}
