//! From a line as a tool handed it over to what it holds: a request, chatter, or something unreadable.

use super::chatter::{self, Setting};
use super::columns::Columns;
use super::entry::{Entry, Parser, UNKNOWN};
use super::parts::{Begun, Joined, Part, Parts};
use super::prefix::{self, Format};

/// How many tools may have wrapped a line in JSON or in parts, one around the other.
const MAX_DEPTH: usize = 4;
pub const TOO_LONG: &str = "longer than 1 MiB";

pub enum Line {
    Request(Entry),
    Ignored,
    /// With its cause.
    Unreadable(String),
    /// It is blank, or is not the last part of its line.
    Nothing,
}

pub struct Reader {
    pub parser: Parser,
    parts: Parts,
    follows_chatter: bool,
    /// Whether requests have come with the name of a pod.
    pub has_pods: bool,
    /// The log's number, and that of the line where the last record began.
    pub origin: (u32, u64),
}

impl Reader {
    pub fn new(parser: Parser, log: u32) -> Self {
        Self { parser, parts: Parts::default(), follows_chatter: false, has_pods: false, origin: (log, 0) }
    }

    /// `line` has no line ending. It keeps its spaces, since a part may end in one.
    pub fn read(&mut self, line: &[u8], number: u64, columns: &Columns) -> Line {
        self.origin.1 = number;
        let odd = memchr::memchr2(b'\r', 0x1b, line).is_some();
        if odd && line.trim_ascii().contains(&b'\r') {
            return Line::Unreadable("has a carriage return inside it; lines must end in LF or CRLF".into());
        }
        let setting = Setting { follows_chatter: std::mem::take(&mut self.follows_chatter), ..Setting::default() };
        self.open(line, odd, columns, setting, 0)
    }

    /// What a line that never ended holds, and its text.
    pub fn finish(&mut self, columns: &Columns) -> Option<(Line, Vec<u8>)> {
        let begun = self.parts.pop()?;
        Some((self.joined(&begun, columns, Setting::default(), MAX_DEPTH), begun.text))
    }

    fn open(&mut self, line: &[u8], may_have_colours: bool, columns: &Columns, setting: Setting, depth: usize) -> Line {
        let tidied = prefix::tidied(line, may_have_colours);
        let line = tidied.as_deref().unwrap_or(line);
        let found = prefix::find(line);
        if found.format == Format::Cri && depth < MAX_DEPTH {
            return self.add(Part::of_cri(&found), found.prefix, columns, setting, depth);
        }
        if found.format == Format::Unknown && prefix::is_all(line) {
            self.follows_chatter = setting.follows_chatter;
            return Line::Nothing;
        }
        if found.prefix.ends_with(b" times: [ ") {
            return Line::Unreadable("stands for several lines; turn off rsyslog's RepeatedMsgReduction".into());
        }
        let fault = match self.parser.parse(&found, columns, self.origin) {
            Ok(Some(entry)) => {
                self.has_pods = self.has_pods || (!found.prefix.is_empty() && prefix::names_a_pod(found.prefix));
                return Line::Request(entry);
            }
            Ok(None) => return Line::Ignored,
            Err(fault) => fault,
        };
        let may_wrap = found.format == Format::Json && !fault.is_request && depth < MAX_DEPTH;
        if let Some(part) = may_wrap.then(|| Part::of_json(&found)).flatten() {
            let is_stored = part.is_stored;
            return match self.add(part, found.prefix, columns, setting, depth) {
                // A log of requests whose fields have other names may well have a `message`.
                Line::Unreadable(cause) if cause == UNKNOWN && !is_stored => Line::Unreadable(fault.cause),
                line => line,
            };
        }
        self.follows_chatter = chatter::is_chatter(line, &found, setting);
        if self.follows_chatter { Line::Ignored } else { Line::Unreadable(fault.cause) }
    }

    fn add(&mut self, part: Part<'_>, prefix: &[u8], columns: &Columns, outer: Setting, depth: usize) -> Line {
        let setting = Setting { has_level: part.has_level, is_stderr: part.is_stderr, ..outer };
        self.has_pods |= part.names_a_pod || prefix::names_a_pod(prefix);
        match self.parts.add(part, self.origin.1) {
            Joined::Alone(text) => self.open(&text, text.contains(&0x1b), columns, setting, depth + 1),
            Joined::Ended(begun) => self.joined(&begun, columns, setting, depth + 1),
            Joined::NotYet => Line::Nothing,
            Joined::NoRoom => Line::Unreadable("too many lines are in parts at once".into()),
        }
    }

    fn joined(&mut self, begun: &Begun, columns: &Columns, setting: Setting, depth: usize) -> Line {
        self.origin.1 = begun.line;
        match begun {
            Begun { is_too_long: true, .. } => Line::Unreadable(TOO_LONG.into()),
            Begun { has_more: true, .. } => Line::Unreadable("the log ends before its last part".into()),
            Begun { text, .. } => self.open(text, text.contains(&0x1b), columns, setting, depth),
        }
    }
}
