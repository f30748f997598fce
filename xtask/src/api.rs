//! `api`: holds the public API to its listing in `api.txt`, so that no change to it goes unseen.
//!
//! The listing is the declarations in rustdoc's pages. Whatever is hidden there is not API.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use crate::cargo::{self, Workspace};
use crate::process::{Result, execute};
use crate::setup;

const CRATES: [&str; 3] = ["allcomm", "allcomm_worker", "allcomm_ucx"];

/// What the compiler implements for its own ends, and names differently from one version to the next.
const NOISE: [&str; 6] =
    ["Freeze ", "UnwindSafe ", "Unpin ", "StructuralPartialEq ", "TrivialClone ", "Destruct "];

#[derive(clap::Args)]
pub struct Options {
    /// Rewrite that file
    #[arg(long)]
    write: bool,
}

pub fn run(options: &Options) -> Result {
    let file = cargo::root().join("api.txt");
    let listed = fs::read_to_string(&file)?;
    let listed = BTreeSet::from_iter(listed.lines());
    // A line that is listed already keeps its spelling.
    let spellings = BTreeMap::from_iter(listed.iter().map(|&line| (meaning(line), line)));
    let documented = documented_lines()?;
    let mut found = BTreeSet::new();
    for line in &documented {
        found.insert(spellings.get(&meaning(line)).copied().unwrap_or(line));
    }
    if options.write {
        let text = String::from_iter(found.iter().map(|line| format!("{line}\n")));
        return Ok(fs::write(file, text)?);
    }
    if found == listed {
        return Ok(());
    }
    let removed = listed.difference(&found).map(|line| format!("- {line}\n"));
    let added = found.difference(&listed).map(|line| format!("+ {line}\n"));
    let changes = String::from_iter(removed.chain(added));
    Err(format!(
        "the API differs from api.txt:\n{changes}A line that has been released must keep working. To list \
         additions, run `cargo xtask api --write`"
    )
    .into())
}

/// Builds the docs, and returns a line for each declaration in the pages of the [`CRATES`].
fn documented_lines() -> Result<Vec<String>> {
    let mut doc = setup::prepare(None)?.cargo("doc");
    // Libraries only: the `allcomm` binary's pages would overwrite the `allcomm` library's.
    doc.args(cargo::EVERYTHING).args(["--lib", "--no-deps"]);
    execute(doc.env("RUSTDOCFLAGS", "-D warnings"))?;
    let pages = Workspace::read()?.target_dir.join("doc");
    let mut lines = Vec::new();
    for name in CRATES {
        let index = fs::read_to_string(pages.join(name).join("all.html"))?;
        for page in between(&index, "<li><a href=\"", "\"").filter(|link| link.ends_with(".html")) {
            let html = fs::read_to_string(pages.join(name).join(page))?;
            let item = item_path(page);
            for declaration in declarations(&html) {
                lines.push(format!("{name}::{item}: {declaration}"));
            }
        }
    }
    Ok(lines)
}

/// The item that a page describes: `dlpack/struct.Tensor.html` gives `dlpack::Tensor`.
fn item_path(page: &str) -> String {
    let (module, file) = page.rsplit_once('/').unwrap_or(("", page));
    let item = file.split('.').nth(1).unwrap_or(file);
    if module.is_empty() { item.to_owned() } else { format!("{module}::{item}") }
}

/// A line without what changes when its item moves to a crate below, where rustdoc spells types out.
fn meaning(line: &str) -> String {
    let item = line.split(": ").next().and_then(|path| path.rsplit("::").next()).unwrap_or("");
    line.replace("Self", item)
        .replace(&format!("{item}<'a>"), item)
        .replace("&'static [", "&[")
        .replace(", Error>", ">")
}

/// Each piece of `text` that lies between a `start` and the next `end`.
fn between<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    let after_starts = text.split(start).skip(1);
    after_starts.filter_map(move |rest| rest.split_once(end)).map(|(piece, _)| piece)
}

/// An item's own declaration, its public methods and constants, and the traits that it implements.
fn declarations(html: &str) -> Vec<String> {
    let html = html.split("id=\"blanket-implementations\"").next().unwrap_or(html);
    let (own, rest) = html.split_once("id=\"trait-implementations\"").unwrap_or((html, ""));
    let own = own.split("id=\"deref-methods").next().unwrap_or(own);
    let mut found =
        Vec::from_iter(between(html, "<pre class=\"rust item-decl\">", "</pre>").map(plain));
    for member in between(own, "<h4 class=\"code-header\">", "</h4>").map(plain) {
        if member.starts_with("pub ") {
            found.push(member);
        }
    }
    for part in [own, rest] {
        for heading in between(part, "<h3 class=\"code-header\">", "</h3>").map(plain) {
            let is_of_a_trait = heading.contains(" for ");
            if is_of_a_trait && !NOISE.iter().any(|noise| heading.contains(noise)) {
                found.push(heading);
            }
        }
    }
    found
}

/// The text of some HTML, on one line.
fn plain(html: &str) -> String {
    let html = html
        .replace("<div", " <div")
        .replace("<summary class=\"hideme\"><span>", "<")
        .replace("</span></summary>", ">");
    let mut pieces = html.split('<');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        if let Some((_tag, after_tag)) = piece.split_once('>') {
            text += after_tag;
        }
    }
    let text = text
        .replace("&lt;", "<")
        .replace("&gt;", ">")
        .replace("&#39;", "'")
        .replace("&quot;", "\"")
        .replace("&amp;", "&");
    let text = Vec::from_iter(text.split_whitespace().filter(|&word| word != "ⓘ")).join(" ");
    text.replace("( ", "(").replace(", )", ")").trim_end_matches(',').into()
}

#[test]
fn a_page_gives_its_declarations_and_not_those_of_blanket_impls() {
    let page = r#"<pre class="rust item-decl"><code>pub struct A;</code></pre>
        <h4 class="code-header">pub fn <a href="x">f</a>(
            &amp;self,
        ) -&gt; u8</h4><h2 id="trait-implementations"></h2><h3 class="code-header">impl !Sync for A</h3>
        <h3 class="code-header">impl Freeze for A</h3>
        <h2 id="blanket-implementations"></h2><h3 class="code-header">impl Any for T</h3>"#;
    assert_eq!(declarations(page), ["pub struct A;", "pub fn f(&self) -> u8", "impl !Sync for A"]);
}

#[test]
fn a_line_means_the_same_however_rustdoc_spells_it() {
    let meanings =
        |ends: [&str; 2]| ends.map(|end| meaning(&format!("a::Parts: pub fn f() -> {end}")));
    for same in [
        ["Self", "Parts<'a>"],
        ["Result<u8>", "Result<u8, Error>"],
        ["&[Self]", "&'static [Parts]"],
    ] {
        let [one, other] = meanings(same);
        assert_eq!(one, other);
    }
    for different in [["Self", "Config"], ["Result<u8>", "Result<u8, String>"]] {
        let [one, other] = meanings(different);
        assert_ne!(one, other);
    }
}
