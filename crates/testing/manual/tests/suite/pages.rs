//! Reads the pages of the manual.

use std::fs;
use std::path::{Path, PathBuf};

/// The folder `docs`.
pub fn docs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../docs")
}

pub fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()))
}

/// A fenced block of code, with the prose between it and the block before.
pub struct CodeBlock<'a> {
    pub prose_before: &'a str,
    pub language: &'a str,
    pub code: &'a str,
}

pub fn code_blocks(page: &str) -> Vec<CodeBlock<'_>> {
    let pieces: Vec<&str> = page.split("```").collect();
    let mut blocks = Vec::new();
    for &[prose_before, fenced] in pieces.as_chunks().0 {
        let (language, code) = fenced.split_once('\n').expect("a fence ends its line");
        blocks.push(CodeBlock { prose_before, language, code });
    }
    blocks
}

/// The text of a `page` outside its blocks of code.
pub fn prose(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

/// The targets of the links in some `prose`.
pub fn link_targets(prose: &str) -> Vec<&str> {
    let mut targets = Vec::new();
    for after_text in prose.split("](").skip(1) {
        let (target, _) = after_text.split_once(')').expect("a link ends with a bracket");
        targets.push(target);
    }
    targets
}
