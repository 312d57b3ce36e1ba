//! A file of YAML or JSON, and messages that point into it.

use std::cell::OnceCell;
use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::Serialize;

use super::dump;
use super::file::{decoded, name, open};
use super::yaml::{self, MAX_BYTES, Node, Place, Syntax};
use crate::text;

/// An error or a warning.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub file: Box<str>,
    pub line: Option<usize>,
    pub column: Option<usize>,
    /// Stays the same when the message is reworded.
    pub code: &'static str,
    pub message: String,
    /// The line, or the part of it around the column, and how far into that the column is.
    #[serde(skip)]
    excerpt: Option<(Box<str>, usize)>,
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((line, column)) = self.line.zip(self.column) else {
            return write!(out, "{}: {}", self.file, self.message);
        };
        write!(out, "{}:{line}:{column}: {}", self.file, self.message)?;
        let Some((excerpt, offset)) = &self.excerpt else { return Ok(()) };
        write!(out, "\n{line:>6} | {excerpt}\n{:>6} | {:offset$}^", "", "")
    }
}

impl std::error::Error for Finding {}

pub struct Document {
    pub name: String,
    pub text: String,
    pub syntax: Syntax,
    /// One for each YAML document in the file.
    pub roots: Vec<Node>,
    /// Envoy's `/config_dump` as it was written, if the file is one. `roots` then has what is serving.
    pub dump: Option<Node>,
    index: OnceCell<Index>,
}

/// Finds a place without reading all that comes before it, even in a file of one line.
struct Index {
    /// For each line, how many characters come before it.
    lines: Vec<usize>,
    /// The offset of one character in every `STRIDE`.
    offsets: Vec<usize>,
}

const STRIDE: usize = 256;

impl Index {
    fn new(text: &str) -> Self {
        let breaks = text.chars().zip(1..).filter(|(c, _)| *c == '\n').map(|(_, next)| next);
        let offsets = text.char_indices().step_by(STRIDE).map(|(offset, _)| offset).collect();
        Self { lines: std::iter::once(0).chain(breaks).collect(), offsets }
    }
}

impl Document {
    /// Up to `most` characters of a line, after `skipped` of them.
    pub(super) fn part(&self, line: usize, skipped: usize, most: usize) -> Option<String> {
        let index = self.index.get_or_init(|| Index::new(&self.text));
        let start = index.lines.get(line.checked_sub(1)?)? + skipped;
        let length = index.lines.get(line).map_or(most, |next| most.min(next.saturating_sub(start)));
        let rest = self.text[*index.offsets.get(start / STRIDE)?..].chars().skip(start % STRIDE);
        let part: String = rest.take(length).collect();
        part.lines().next().map(|line| line.trim_end_matches('\r').to_owned())
    }

    pub fn read(path: &Path) -> Result<Self, Finding> {
        let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let syntax = if is_json { Syntax::Json } else { Syntax::Yaml };
        let mut document = Self {
            name: name(path),
            text: String::new(),
            syntax,
            roots: Vec::new(),
            dump: None,
            index: OnceCell::new(),
        };
        let size =
            open(path).and_then(|file| decoded(file).take(MAX_BYTES as u64 + 1).read_to_string(&mut document.text));
        if size.map_err(|error| document.finding(None, "unreadable", &error.to_string()))? > MAX_BYTES {
            return Err(document.finding(None, "unreadable", "is larger than 32 MiB"));
        }
        let root = parse(&document.text, syntax);
        document.roots = root.map_err(|(place, cause)| document.finding(Some(place), "syntax", &cause))?;
        if let [root] = document.roots.as_mut_slice()
            && !dump::sections(root).is_empty()
        {
            document.dump = Some(std::mem::replace(root, dump::serving(root)));
        }
        Ok(document)
    }

    pub fn finding(&self, place: Option<Place>, code: &'static str, message: &str) -> Finding {
        let excerpt = place.and_then(|Place(line, column)| {
            let skipped = column.saturating_sub(100);
            let shown = self.part(line, skipped, 160)?;
            Some((text::printable(&shown).into(), column.saturating_sub(skipped + 1)))
        });
        let (line, column) = place.map(|Place(line, column)| (line, column)).unzip();
        Finding { file: self.name.as_str().into(), line, column, code, message: text::printable(message), excerpt }
    }
}

pub(super) fn parse(text: &str, syntax: Syntax) -> Result<Vec<Node>, (Place, String)> {
    if syntax == Syntax::Yaml {
        return yaml::parse(text, syntax);
    }
    let value: serde_json::Value = serde_json::from_str(text).map_err(|error| {
        let cause = error.to_string();
        (Place(error.line(), error.column().max(1)), cause.split(" at line ").next().unwrap_or_default().to_owned())
    })?;
    // The YAML parser is here for the places. Rare JSON is not YAML, and then has only those of its plain form.
    yaml::parse(text, syntax).or_else(|_| yaml::parse(&value.to_string(), syntax))
}
