//! Reads the paths that a crate's modules mention, and finds the module that each path leads to.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The segments of a path, such as `super`, `job`, `Job`.
pub type Segments = Vec<String>;

/// The most `use` declarations that a path is followed through. `use libc::{self}` leads to itself.
const MAX_HOPS: usize = 8;

#[derive(Default)]
pub struct Module {
    pub file: PathBuf,
    /// The paths of several segments in its code. A glob ends in `*`.
    pub paths: Vec<Segments>,
    /// The path behind each name that a `use` brings in.
    uses: BTreeMap<String, Segments>,
}

/// A crate's modules, by their paths from its root.
#[derive(Default)]
pub struct Modules(pub BTreeMap<Segments, Module>);

/// Where a path leads.
pub enum Target {
    Module(Segments),
    /// An item that this module defines, or gets through a glob.
    ItemIn(Segments),
    /// Something from another crate, or from the function that has the path.
    Foreign,
}

impl Modules {
    /// Reads the crate whose root is the file `root`.
    pub fn read(root: &Path) -> Self {
        let mut modules = Self::default();
        modules.scan(&[], root, &root.with_file_name(""), tokens_of(root));
        modules
    }

    /// Notes what `tokens` mention. They are part of a `module` whose children lie in `folder`.
    fn scan(&mut self, module: &[String], file: &Path, folder: &Path, tokens: TokenStream) {
        self.0.entry(module.into()).or_default().file = file.into();
        let tokens = Vec::from_iter(tokens);
        let mut rest = &tokens[..];
        while !rest.is_empty() {
            let own = self.0.get_mut(module).expect("it was entered above");
            rest = match rest {
                [TokenTree::Punct(sign), TokenTree::Group(attribute), item @ ..]
                    if sign.as_char() == '#' && is_for_tests(&attribute.stream()) =>
                {
                    after_item(item)
                }
                [TokenTree::Ident(word), TokenTree::Ident(name), body, after @ ..]
                    if word == "mod" =>
                {
                    let child = [module, &[name.to_string()]].concat();
                    let folder = folder.join(name.to_string());
                    if let TokenTree::Group(body) = body {
                        self.scan(&child, file, &folder, body.stream());
                    } else {
                        let file = file_for(&folder);
                        self.scan(&child, &file, &folder, tokens_of(&file));
                    }
                    after
                }
                [TokenTree::Ident(word), _bang, TokenTree::Ident(name), after @ ..]
                    if word == "macro_rules" && !module.is_empty() =>
                {
                    // A path to an exported macro names it as if the root had a `use` of it.
                    let definition = [module, &[name.to_string()]].concat();
                    let root = self.0.get_mut(&[][..]).expect("the root is entered first");
                    root.uses.entry(name.to_string()).or_insert(definition);
                    after
                }
                [TokenTree::Ident(word), tree @ ..] if word == "use" => {
                    own.add_use(Vec::new(), tree)
                }
                [TokenTree::Ident(_), ..] => {
                    let mut path = Vec::new();
                    let after = take_path(rest, &mut path);
                    if path.len() > 1 {
                        own.paths.push(path);
                    }
                    after
                }
                [TokenTree::Group(group), after @ ..] => {
                    self.scan(module, file, folder, group.stream());
                    after
                }
                _ => &rest[1..],
            };
        }
    }

    /// Where `path` leads when it is written in the module `from`.
    pub fn resolve(&self, from: &[String], path: &[String]) -> Target {
        self.follow(from, path, MAX_HOPS)
    }

    fn follow(&self, from: &[String], path: &[String], hops: usize) -> Target {
        let mut module = from.to_vec();
        for (index, name) in path.iter().enumerate() {
            let child = [&module[..], std::slice::from_ref(name)].concat();
            let used = self.0[&module].uses.get(name);
            // A function may share its name with a module, and only the module can precede `::`.
            let is_last = index + 1 == path.len();
            let is_child = self.0.contains_key(&child) && !(is_last && used.is_some());
            module = match (name.as_str(), used) {
                ("crate", _) => Vec::new(),
                ("self", _) => module,
                ("super", _) => module[..module.len().saturating_sub(1)].to_vec(),
                _ if is_child => child,
                (_, Some(source)) if hops > 0 => match self.follow(&module, source, hops - 1) {
                    Target::Module(module) => module,
                    item => return item,
                },
                _ if index == 0 => return Target::Foreign,
                _ => return Target::ItemIn(module),
            };
        }
        Target::Module(module)
    }
}

impl Module {
    /// Notes the tree of a `use` that `tokens` begin with, below `path`. Returns the tokens after it.
    fn add_use<'a>(&mut self, mut path: Segments, tokens: &'a [TokenTree]) -> &'a [TokenTree] {
        let rest = take_path(tokens, &mut path);
        path.pop_if(|last| last == "self");
        let mut name = path.last().cloned().unwrap_or_default();
        match rest {
            [TokenTree::Group(group), after @ ..] => {
                let trees = Vec::from_iter(group.stream());
                for tree in trees.split(|token| is_sign(token, ',')).filter(|tree| !tree.is_empty())
                {
                    self.add_use(path.clone(), tree);
                }
                return after;
            }
            [star, ..] if is_sign(star, '*') => {
                path.push("*".to_owned());
                self.paths.push(path);
                return rest;
            }
            [TokenTree::Ident(_as), TokenTree::Ident(other), ..] => name = other.to_string(),
            _ => {}
        }
        self.uses.insert(name, path.clone());
        self.paths.push(path);
        rest
    }
}

fn tokens_of(file: &Path) -> TokenStream {
    let name = file.display();
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{name}: {error}"));
    text.parse().unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// The file of the module whose children lie in `folder`.
fn file_for(folder: &Path) -> PathBuf {
    let inside = folder.join("mod.rs");
    if inside.exists() { inside } else { folder.with_extension("rs") }
}

fn is_sign(token: &TokenTree, sign: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == sign)
}

/// Moves the names that `::` joins from the start of `tokens` to `path`, and returns the other tokens.
fn take_path<'a>(mut tokens: &'a [TokenTree], path: &mut Segments) -> &'a [TokenTree] {
    while let [TokenTree::Ident(name), after @ ..] = tokens {
        path.push(name.to_string());
        match after {
            [first, second, next @ ..] if is_sign(first, ':') && is_sign(second, ':') => {
                tokens = next;
            }
            _ => return after,
        }
    }
    tokens
}

/// The tokens after the item that `tokens` begin with, which ends in `;` or in braces.
fn after_item(tokens: &[TokenTree]) -> &[TokenTree] {
    let is_end = |token: &TokenTree| match token {
        TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
        _ => is_sign(token, ';'),
    };
    tokens.iter().position(is_end).map_or(&[], |end| &tokens[end + 1..])
}

/// Whether an attribute is `#[test]`, `#[cfg(test)]` or `#[cfg(all(test, ..))]`.
fn is_for_tests(attribute: &TokenStream) -> bool {
    let text = attribute.to_string().replace(' ', "");
    text == "test" || text == "cfg(test)" || text.starts_with("cfg(all(test,")
}
