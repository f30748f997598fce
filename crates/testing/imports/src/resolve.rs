//! Follows a path through `use` declarations to the module that defines what it names.

use crate::modules::{Modules, Segments};

/// What a path names. A name can be several things: one in each namespace, or for each `cfg`.
pub enum Target {
    Module(Segments),
    /// An item that this module defines, or something inside that item.
    ItemIn(Segments),
    /// Something from another crate.
    Foreign,
}

pub struct Resolver<'a> {
    modules: &'a Modules,
    /// The names being looked up, with their modules. Globs can lead in circles.
    open: Vec<(Segments, String)>,
}

impl<'a> Resolver<'a> {
    pub fn new(modules: &'a Modules) -> Self {
        Self { modules, open: Vec::new() }
    }

    /// What `path` names when it is written in the module `from`.
    pub fn resolve(&mut self, from: &[String], path: &[String]) -> Vec<Target> {
        let mut targets = vec![Target::Module(from.into())];
        for (index, name) in path.iter().enumerate() {
            // A function may share its name with a module, and only the module can precede `::`.
            if targets.iter().any(|target| matches!(target, Target::Module(_))) {
                targets.retain(|target| matches!(target, Target::Module(_)));
            }
            let step = |target| {
                let Target::Module(module) = target else { return vec![target] };
                match self.look_up(&module, name) {
                    found if !found.is_empty() => found,
                    _ if index == 0 => vec![Target::Foreign],
                    // A macro made it.
                    _ => vec![Target::ItemIn(module)],
                }
            };
            targets = targets.into_iter().flat_map(step).collect();
        }
        targets
    }

    /// Where a macro is defined that `from` calls by a bare name, with no `use`.
    pub fn macro_in_scope(&self, from: &[String], name: &str) -> Option<Target> {
        let own = &self.modules[from];
        if own.macros.contains(name) || own.uses.iter().any(|(used, _)| used == name) {
            return None;
        }
        let (path, _) = self.modules.iter().find(|(_, module)| module.macros.contains(name))?;
        Some(Target::ItemIn(path.clone()))
    }

    fn look_up(&mut self, path: &[String], name: &str) -> Vec<Target> {
        match name {
            "crate" => return vec![Target::Module(Vec::new())],
            "self" => return vec![Target::Module(path.into())],
            "super" => return vec![Target::Module(path[..path.len().saturating_sub(1)].into())],
            _ => {}
        }
        let module = &self.modules[path];
        let mut found = Vec::new();
        let child = [path, &[name.into()]].concat();
        if self.modules.contains_key(&child) {
            found.push(Target::Module(child));
        }
        if module.items.contains(name) || module.macros.contains(name) {
            found.push(Target::ItemIn(path.into()));
        }
        let key = (path.into(), name.into());
        if self.open.contains(&key) {
            return found;
        }
        self.open.push(key);
        for (_, source) in module.uses.iter().filter(|(used, _)| used == name) {
            found.extend(self.resolve(path, source));
        }
        if found.is_empty() {
            for glob in &module.globs {
                for target in self.resolve(path, glob) {
                    if let Target::Module(source) = target {
                        found.extend(self.look_up(&source, name));
                    }
                }
            }
        }
        self.open.pop();
        found
    }
}
