//! The graph of imports between files, and the two faults that it can have.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use crate::modules::{Modules, Segments, Target};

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
        let modules = Modules::read(root);
        let folder = root.with_file_name("");
        let file_of = |module: &Segments| {
            let file = modules.0[module].file.strip_prefix(&folder);
            file.expect("modules lie below the root").display().to_string()
        };
        let mut edges = BTreeMap::new();
        for (from, module) in &modules.0 {
            let imported: &mut BTreeMap<_, _> = edges.entry(file_of(from)).or_default();
            for path in &module.paths {
                // Naming a module imports nothing yet.
                if let Target::ItemIn(to) = modules.resolve(from, path)
                    && file_of(&to) != file_of(from)
                {
                    imported.entry(file_of(&to)).or_insert(path.join("::"));
                }
            }
        }
        Self { edges }
    }

    /// Describes the shortest cycle through each file that lies on one.
    pub fn cycles(&self) -> Vec<String> {
        let mut cycles = BTreeSet::new();
        for mut cycle in self.edges.keys().filter_map(|file| self.shortest_cycle(file)) {
            // The same cycle is found from each of its files, so it is turned to start at the least.
            let least = (0..cycle.len()).min_by_key(|&index| cycle[index]).unwrap_or(0);
            cycle.rotate_left(least);
            cycle.push(cycle[0]);
            let steps = cycle.windows(2).map(|pair| self.describe(pair[0], pair[1]));
            cycles.insert(Vec::from_iter(steps).join("; "));
        }
        Vec::from_iter(cycles)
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
