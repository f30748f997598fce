//! Parses a crate into its modules, with the names that each defines, imports and mentions.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, Meta, Token, UseTree};

/// The segments of a path, such as `super`, `job`, `Job`.
pub type Segments = Vec<String>;

/// Each module, by its path from the crate's root.
pub type Modules = BTreeMap<Segments, Module>;

#[derive(Default)]
pub struct Module {
    pub file: PathBuf,
    /// Its items, but for modules and macros.
    pub items: BTreeSet<String>,
    pub macros: BTreeSet<String>,
    /// Each name that a `use` brings in, and the path behind it.
    pub uses: Vec<(String, Segments)>,
    /// The paths before a `::*`.
    pub globs: Vec<Segments>,
    /// The paths in its code that have several segments.
    pub paths: BTreeSet<Segments>,
    /// The macros that it calls by a bare name.
    pub calls: BTreeSet<String>,
}

/// Reads the crate whose root is the file `root`.
pub fn read(root: &Path) -> Modules {
    let mut modules = Modules::new();
    let folder = root.with_file_name("");
    Reader { modules: &mut modules, path: Vec::new(), file: root.into(), folder }.read_file();
    modules
}

/// Reads one module.
struct Reader<'a> {
    modules: &'a mut Modules,
    path: Segments,
    file: PathBuf,
    /// Where the files of its children are.
    folder: PathBuf,
}

impl Reader<'_> {
    fn module(&mut self) -> &mut Module {
        let file = &self.file;
        (self.modules.entry(self.path.clone()))
            .or_insert_with(|| Module { file: file.clone(), ..Module::default() })
    }

    fn read_file(&mut self) {
        let name = self.file.display();
        let text = fs::read_to_string(&self.file).unwrap_or_else(|error| panic!("{name}: {error}"));
        let file = syn::parse_file(&text).unwrap_or_else(|error| panic!("{name}: {error}"));
        self.read_items(&file.items);
    }

    fn read_items(&mut self, items: &[Item]) {
        let names = items.iter().filter_map(|item| heading(item).1);
        self.module().items.extend(names.map(ToString::to_string));
        items.iter().for_each(|item| self.visit_item(item));
    }

    fn add_use(&mut self, mut path: Segments, tree: &UseTree) {
        let (last, name) = match tree {
            UseTree::Path(tree) => {
                path.push(tree.ident.to_string());
                return self.add_use(path, &tree.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(path.clone(), tree));
            }
            UseTree::Glob(_) => return self.module().globs.push(path),
            UseTree::Name(tree) => (&tree.ident, None),
            UseTree::Rename(tree) => (&tree.ident, Some(tree.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        let name = name.or_else(|| path.last().cloned()).unwrap_or_default();
        self.module().uses.push((name, path));
    }

    fn add_path(&mut self, path: Segments, is_macro: bool) {
        match &path[..] {
            [name] if is_macro => _ = self.module().calls.insert(name.clone()),
            [] | [_] => {}
            _ => _ = self.module().paths.insert(path),
        }
    }

    /// A macro's input has no grammar, so this takes every run of names that `::` joins.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let mut tokens = tokens.into_iter().peekable();
        let is_punct = |token: &TokenTree, sign, spacing| {
            let TokenTree::Punct(punct) = token else { return false };
            punct.as_char() == sign && punct.spacing() == spacing
        };
        while let Some(token) = tokens.next() {
            match token {
                TokenTree::Group(group) => self.add_tokens(group.stream()),
                TokenTree::Ident(first) => {
                    let mut path = vec![first.to_string()];
                    while tokens.next_if(|it| is_punct(it, ':', Spacing::Joint)).is_some() {
                        tokens.next();
                        let name = tokens.next_if(|it| matches!(it, TokenTree::Ident(_)));
                        path.extend(name.as_ref().map(ToString::to_string));
                    }
                    let bang = tokens.next_if(|it| is_punct(it, '!', Spacing::Alone));
                    self.add_path(path, bang.is_some());
                }
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
        }
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        if !is_for_tests(heading(item).0) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_for_tests(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let name = item.ident.to_string();
        let is_moved = item.attrs.iter().any(|attribute| attribute.path().is_ident("path"));
        assert!(!is_moved, "{}: `#[path]` on `{name}` is not supported", self.file.display());
        let folder = self.folder.join(&name);
        let file = match item.content {
            Some(_) => self.file.clone(),
            None if folder.join("mod.rs").exists() => folder.join("mod.rs"),
            None => folder.with_extension("rs"),
        };
        let path = [&self.path[..], &[name]].concat();
        let mut child = Reader { modules: self.modules, path, file, folder };
        match &item.content {
            Some((_, items)) => child.read_items(items),
            None => child.read_file(),
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.add_use(Vec::new(), &item.tree);
        }
    }

    fn visit_item_macro(&mut self, item: &syn::ItemMacro) {
        self.module().macros.extend(item.ident.as_ref().map(ToString::to_string));
        visit::visit_item_macro(self, item);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.add_path(segments(&call.path), true);
        self.add_tokens(call.tokens.clone());
    }

    fn visit_meta_list(&mut self, list: &syn::MetaList) {
        self.add_tokens(list.tokens.clone());
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_path(segments(path), false);
        visit::visit_path(self, path);
    }
}

/// Empty for a path that starts with `::`, which leads to another crate.
fn segments(path: &syn::Path) -> Segments {
    let own = path.segments.iter().filter(|_| path.leading_colon.is_none());
    own.map(|segment| segment.ident.to_string()).collect()
}

/// An item's attributes, and its name unless it is a module or a macro.
fn heading(item: &Item) -> (&[Attribute], Option<&syn::Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        Item::Impl(item) => (&item.attrs, None),
        Item::Macro(item) => (&item.attrs, None),
        Item::Mod(item) => (&item.attrs, None),
        Item::Use(item) => (&item.attrs, None),
        _ => (&[], None),
    }
}

/// `#[test]`, `#[cfg(test)]`, or `#[cfg(all(test, ..))]`.
fn is_for_tests(attributes: &[Attribute]) -> bool {
    fn needs_test(meta: &Meta) -> bool {
        match meta {
            Meta::List(list) if list.path.is_ident("cfg") || list.path.is_ident("all") => list
                .parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)
                .is_ok_and(|terms| terms.iter().any(needs_test)),
            meta => meta.path().is_ident("test"),
        }
    }
    attributes.iter().any(|attribute| needs_test(&attribute.meta))
}
