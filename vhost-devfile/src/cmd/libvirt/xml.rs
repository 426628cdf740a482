// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Edits XML as text, at the byte ranges that a parser reports, so that all other bytes stay. A
//! library that writes the tree out again would change the user's quotes, entities and line
//! endings.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use roxmltree::{Document, Node};

/// An element's namespace, if it has one, and its name.
pub type Name = (Option<&'static str>, &'static str);

pub const fn plain(name: &'static str) -> Name {
    (None, name)
}

pub fn children<'a, 't>(parent: Node<'a, 't>, name: Name) -> impl Iterator<Item = Node<'a, 't>> {
    parent.children().filter(move |child| {
        let tag = child.tag_name();
        child.is_element() && (tag.namespace(), tag.name()) == name
    })
}

/// The first element at `path` below `top`.
pub fn find<'a, 't>(top: Node<'a, 't>, path: &[Name]) -> Option<Node<'a, 't>> {
    path.iter()
        .try_fold(top, |parent, name| children(parent, *name).next())
}

/// Escapes `text` for use as an element's text, or as an attribute's value in either kind of
/// quotes.
pub fn escape(text: &str) -> String {
    let escape = |c: char| match c {
        '&' | '<' | '>' | '"' | '\'' | '\t' | '\n' | '\r' => format!("&#{};", u32::from(c)),
        _ => c.into(),
    };
    text.chars().map(escape).collect()
}

/// A byte range, and the text that replaces it.
pub struct Edit(pub Range<usize>, pub String);

impl Edit {
    /// Adds `element` as the last child, on a line of its own.
    pub fn append(parent: Node, element: &str) -> Self {
        let (text, range) = (parent.document().input_text(), parent.range());
        let outer = format!("\n{}", indentation(parent));
        let added = format!("\n{element}").replace('\n', &format!("{outer}  "));
        let source = &text[range.clone()];
        if source.ends_with("/>") {
            let mut words = source[1..].split(|c: char| c.is_whitespace() || c == '/');
            let name = words.next().unwrap_or_default();
            let content = format!(">{added}{outer}</{name}>");
            return Self(range.end - 2..range.end, content);
        }
        let content = source.rsplit_once("</").map_or(source, |(start, _)| start);
        let end = range.start + content.trim_end().len();
        Self(end..end, added)
    }

    /// The inverse of `append`.
    pub fn remove(element: Node) -> Self {
        let before = &element.document().input_text()[..element.range().start];
        Self(before.trim_end().len()..element.range().end, String::new())
    }
}

fn indentation<'t>(element: Node<'_, 't>) -> &'t str {
    let before = &element.document().input_text()[..element.range().start];
    let line = before.rsplit('\n').next().unwrap_or_default();
    &line[..line.len() - line.trim_start().len()]
}

/// The XML of a domain.
#[derive(Clone, PartialEq)]
pub struct Xml(String);

impl Xml {
    pub fn new(text: String) -> Result<Self> {
        let xml = Self(text);
        let is_domain = xml.read(|top| Ok(top.has_tag_name("domain")))?;
        ensure!(is_domain, "not a domain: give what `virsh dumpxml` prints");
        Ok(xml)
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    /// Calls `read` with the top element.
    pub fn read<T>(&self, read: impl FnOnce(Node) -> Result<T>) -> Result<T> {
        let document = Document::parse(&self.0).context("the domain's XML is malformed")?;
        read(document.root_element())
    }

    pub fn has(&self, path: &[Name]) -> Result<bool> {
        self.read(|top| Ok(find(top, path).is_some()))
    }

    /// Makes the edits that `plan` gives, which must not overlap.
    pub fn edit(&mut self, plan: impl FnOnce(Node) -> Result<Vec<Edit>>) -> Result<()> {
        let mut edits = self.read(plan)?;
        edits.sort_by_key(|edit| edit.0.start);
        for Edit(range, text) in edits.into_iter().rev() {
            self.0.replace_range(range, &text);
        }
        Ok(())
    }

    /// Adds `element` as the last child of the element at `parent`.
    pub fn append(&mut self, parent: &[Name], element: &str) -> Result<()> {
        self.edit(|top| {
            let parent = find(top, parent).context("the domain has lost an element")?;
            Ok(vec![Edit::append(parent, element)])
        })
    }

    /// If no element is at `path`, adds one with the tag `name` and with `attributes`.
    pub fn ensure(&mut self, path: &[Name], name: &str, attributes: &str) -> Result<()> {
        if self.has(path)? {
            return Ok(());
        }
        let element = format!("<{name}{attributes}>\n</{name}>");
        self.append(&path[..path.len() - 1], &element)
    }

    /// Removes the element at `path` if it holds nothing but white space.
    pub fn prune(&mut self, path: &[Name]) -> Result<()> {
        let is_blank = |node: Node| node.is_text() && node.text().unwrap_or("").trim().is_empty();
        self.edit(|top| {
            let empty = find(top, path).filter(|element| element.children().all(is_blank));
            Ok(empty.map(Edit::remove).into_iter().collect())
        })
    }
}

/// Prefixes `name` so that, as a child of `parent`, it is in the parent's namespace.
pub fn qualified(parent: Node, name: &str) -> String {
    let namespace = parent.tag_name().namespace();
    match namespace.and_then(|namespace| parent.lookup_prefix(namespace)) {
        Some(prefix) => format!("{prefix}:{name}"),
        None => name.into(),
    }
}
