//! A file of YAML or JSON, and messages that point into it.

use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::Serialize;

use super::file::{decoded, name, open};
use super::yaml::{self, Node, Place, Syntax};
use crate::text;

/// Room for a large Envoy config. The filter has its own limit for the policy in it.
const MAX_BYTES: u64 = 32 << 20;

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
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, Finding> {
        let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let syntax = if is_json { Syntax::Json } else { Syntax::Yaml };
        let mut document = Self { name: name(path), text: String::new(), syntax, roots: Vec::new() };
        let size = open(path).and_then(|file| decoded(file).take(MAX_BYTES + 1).read_to_string(&mut document.text));
        if size.map_err(|error| document.finding(None, "unreadable", &error.to_string()))? as u64 > MAX_BYTES {
            return Err(document.finding(None, "unreadable", "is larger than 32 MiB"));
        }
        let root = parse(&document.text, syntax);
        document.roots = root.map_err(|(place, cause)| document.finding(Some(place), "syntax", &cause))?;
        Ok(document)
    }

    pub fn finding(&self, place: Option<Place>, code: &'static str, message: &str) -> Finding {
        let excerpt = place.and_then(|Place(line, column)| {
            let skipped = column.saturating_sub(100);
            let shown: String = self.text.lines().nth(line.checked_sub(1)?)?.chars().skip(skipped).take(160).collect();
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
