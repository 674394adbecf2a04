//! Checks that the manual's links lead somewhere, and that the tests cover its examples.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The code fences whose examples a test compiles or runs. crates/ccl-py/tests/manual.py finds the
/// Python examples by itself, but a page's Rust examples must be listed in src/manual.rs.
const TESTED_FENCES: [&str; 4] = ["rust", "rust,no_run", "rust,standalone_crate", "python"];
/// The other fences that a page may use. Rustdoc would take a fence without a language for Rust.
const OTHER_FENCES: [&str; 5] = ["c", "json", "sh", "text", "toml"];

/// A Markdown file, divided into its prose and its code blocks.
struct Page {
    /// The lines outside code blocks.
    prose: String,
    /// What follows the opening backticks of each code block.
    fences: Vec<String>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let mut page = Self { prose: String::new(), fences: Vec::new() };
        let mut in_code = false;
        for line in fs::read_to_string(path).unwrap().lines() {
            if let Some(fence) = line.trim_start().strip_prefix("```") {
                if !in_code {
                    page.fences.push(fence.to_owned());
                }
                in_code = !in_code;
            } else if !in_code {
                page.prose.extend([line, "\n"]);
            }
        }
        page
    }

    /// Returns the targets of the page's links and images.
    fn links(&self) -> impl Iterator<Item = &str> {
        self.prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0))
    }

    /// Returns whether GitHub would give one of the page's headings this anchor.
    fn has_anchor(&self, anchor: &str) -> bool {
        self.prose.lines().filter(|line| line.starts_with('#')).any(|heading| {
            let mut title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            title.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
            title == anchor
        })
    }
}

/// Returns the Markdown files in `folder` and below, by their paths from the repository's root.
fn pages_in(folder: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(Path::new(ROOT).join(folder)).unwrap().map(Result::unwrap) {
        let path = folder.join(entry.file_name());
        if entry.path().is_dir() {
            pages.extend(pages_in(&path));
        } else if is_markdown(&path) {
            pages.push(path);
        }
    }
    pages
}

fn is_markdown(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}

#[test]
fn every_relative_link_leads_to_a_file_and_a_heading() {
    let mut pages = pages_in(Path::new("docs"));
    pages.extend(["README.md", "CHANGELOG.md"].map(PathBuf::from));
    let mut broken = Vec::new();
    for name in pages {
        let path = Path::new(ROOT).join(&name);
        for link in Page::read(&path).links().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            if !target.exists() || !anchor.is_empty() && !Page::read(&target).has_anchor(anchor) {
                broken.push(format!("{}: {link}", name.display()));
            }
        }
    }
    assert!(broken.is_empty(), "these links are broken: {broken:#?}");
}

#[test]
fn the_readme_links_to_every_page() {
    let readme = Page::read(&Path::new(ROOT).join("README.md"));
    let mut unlisted = pages_in(Path::new("docs"));
    unlisted.retain(|page| readme.links().all(|link| page != Path::new(link)));
    assert!(unlisted.is_empty(), "the README has no link to {unlisted:?}");
}

#[test]
fn every_rust_and_python_example_is_tested() {
    let doctests = include_str!("../src/manual.rs");
    let mut untested = Vec::new();
    for path in pages_in(Path::new("docs")) {
        let name = path.display();
        let has_doctests = doctests.contains(&format!("include_str!(\"../../{name}\")"));
        for fence in Page::read(&Path::new(ROOT).join(&path)).fences {
            let is_known = TESTED_FENCES.contains(&&*fence) || OTHER_FENCES.contains(&&*fence);
            // A diagram needs no language, unless rustdoc reads its page.
            if !is_known && (has_doctests || !fence.is_empty()) {
                untested.push(format!("{name} has the unknown fence ```{fence}"));
            } else if fence.starts_with("rust") && !has_doctests {
                untested.push(format!("{name} is not listed in tests/src/manual.rs"));
            }
        }
    }
    assert!(untested.is_empty(), "these examples are not tested: {untested:#?}");
}
