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

pub fn run(writes: bool) -> Result {
    let mut doc = setup::prepare(None)?.cargo("doc");
    // Libraries only: the `allcomm` binary's pages would overwrite the `allcomm` library's.
    execute(
        doc.args(cargo::EVERYTHING).args(["--lib", "--no-deps"]).env("RUSTDOCFLAGS", "-D warnings"),
    )?;
    let pages = Workspace::read()?.target_dir.join("doc");
    let mut lines = BTreeSet::new();
    for name in CRATES {
        let all = fs::read_to_string(pages.join(name).join("all.html"))?;
        for page in between(&all, "<li><a href=\"", "\"").filter(|link| link.ends_with(".html")) {
            let html = fs::read_to_string(pages.join(name).join(page))?;
            let (module, file) = page
                .rsplit_once('/')
                .map_or((String::new(), page), |(module, file)| (format!("{module}::"), file));
            let item = file.split('.').nth(1).unwrap_or(file);
            lines.extend(
                declarations(&html).into_iter().map(|it| format!("{name}::{module}{item}: {it}\n")),
            );
        }
    }
    let file = cargo::root().join("api.txt");
    let listed = fs::read_to_string(&file)?;
    let spellings = BTreeMap::from_iter(listed.split_inclusive('\n').map(|it| (meaning(it), it)));
    let found = lines.iter().map(|line| *spellings.get(&meaning(line)).unwrap_or(&&**line));
    let found = String::from_iter(BTreeSet::from_iter(found));
    if writes {
        return Ok(fs::write(file, found)?);
    }
    let only_in = |text: &str, other: &str, sign| {
        let other = BTreeSet::from_iter(other.lines());
        String::from_iter(
            text.lines()
                .filter(|line| !other.contains(line))
                .map(|line| format!("{sign} {line}\n")),
        )
    };
    match only_in(&listed, &found, '-') + &only_in(&found, &listed, '+') {
        changes if changes.is_empty() => Ok(()),
        changes => Err(format!(
            "the API differs from api.txt:\n{changes}A line that has been released must keep working. To list \
             additions, run `cargo xtask api --write`"
        )
        .into()),
    }
}

/// A line without what changes when its item moves to a crate below, where rustdoc spells types out. The listing keeps its
/// own spelling.
fn meaning(line: &str) -> String {
    let item = line.split(": ").next().and_then(|path| path.rsplit("::").next()).unwrap_or("");
    line.replace("Self", item)
        .replace(&format!("{item}<'a>"), item)
        .replace("&'static [", "&[")
        .replace(", Error>", ">")
}

fn between<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(start).skip(1).filter_map(move |rest| Some(rest.split_once(end)?.0))
}

/// An item's own declaration, its public methods and constants, and the traits that it implements.
fn declarations(html: &str) -> Vec<String> {
    let html = html.split("id=\"blanket-implementations\"").next().unwrap_or(html);
    let (own, rest) = html.split_once("id=\"trait-implementations\"").unwrap_or((html, ""));
    let own = own.split("id=\"deref-methods").next().unwrap_or(own);
    let members = between(own, "<h4 class=\"code-header\">", "</h4>")
        .map(plain)
        .filter(|it| it.starts_with("pub "));
    let impls = [own, rest]
        .into_iter()
        .flat_map(|part| between(part, "<h3 class=\"code-header\">", "</h3>"))
        .map(plain);
    let impls =
        impls.filter(|it| it.contains(" for ") && !NOISE.iter().any(|noise| it.contains(noise)));
    between(html, "<pre class=\"rust item-decl\">", "</pre>")
        .map(plain)
        .chain(members)
        .chain(impls)
        .collect()
}

/// The text of some HTML, on one line.
fn plain(html: &str) -> String {
    let html = html
        .replace("<div", " <div")
        .replace("<summary class=\"hideme\"><span>", "<")
        .replace("</span></summary>", ">");
    let pieces = html.split('<').enumerate();
    let text =
        String::from_iter(pieces.map(|(index, it)| {
            if index == 0 { it } else { it.split_once('>').map_or("", |it| it.1) }
        }));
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
