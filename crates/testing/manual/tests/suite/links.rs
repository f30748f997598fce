//! The links between the pages, and from them to the sources.

use std::fs;

use crate::pages::{docs, link_targets, prose, read};

/// The anchors of a page's headings, as GitHub makes them.
fn anchors(page: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    for heading in prose(page).lines().filter(|line| line.starts_with('#')) {
        let mut anchor = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        anchor.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
        anchors.push(anchor);
    }
    anchors
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut pages = vec![docs().join("../README.md"), docs().join("../CHANGELOG.md")];
    for entry in fs::read_dir(docs()).unwrap() {
        pages.push(entry.unwrap().path());
    }
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));

    for page in pages {
        for target in link_targets(&prose(&read(&page))) {
            if target.starts_with("https://") {
                continue;
            }
            let (path, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if path.is_empty() { page.clone() } else { page.with_file_name(path) };
            let works = file.exists()
                && (anchor.is_empty() || anchors(&read(&file)).contains(&anchor.to_string()));
            assert!(works, "{} has a broken link to {target}", page.display());
        }
    }
}
