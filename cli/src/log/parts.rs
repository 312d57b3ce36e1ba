//! Lines as container runtimes store them: inside JSON, or after a stream's name, and in parts if they are long.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::prefix::Found;

/// Envoy allows a request 8 MiB of headers at most, and a log holds a few of them.
pub(super) const MAX_LINE: usize = 1 << 20;
/// The most bytes for the lines of one log that have begun and not ended.
const MAX_BYTES: usize = 4 * MAX_LINE;
/// What such a line costs beside its text.
const LINE_BYTES: usize = 256;

/// A line that a container wrote, or a part of one.
pub struct Part<'a> {
    pub text: Cow<'a, [u8]>,
    /// Parts of different streams may alternate.
    stream: Vec<u8>,
    is_last: bool,
    /// Whether it is known that more was written. Docker stores a last line with no newline as it stores a part.
    has_more: bool,
    /// Whether it is surely a container's line, and not some other message.
    pub is_stored: bool,
    pub is_stderr: bool,
    pub has_level: bool,
    pub names_a_pod: bool,
}

impl<'a> Part<'a> {
    pub fn of_cri(Found { prefix, record, .. }: &Found<'a>) -> Self {
        let text = record.splitn(3, |byte| *byte == b' ').nth(2).unwrap_or_default();
        // The last word is the time, which grep joins to its file's name.
        let time = (0..prefix.len()).rfind(|at| super::prefix::has_shape(&prefix[*at..], "0000-00-00T"));
        let stream = [&prefix[..time.unwrap_or(0)], &record[..6]].concat();
        let (has_more, is_stderr) = (record[7] == b'P', record.starts_with(b"stderr"));
        Self {
            text: text.into(),
            stream,
            is_last: !has_more,
            has_more,
            is_stored: true,
            is_stderr,
            has_level: false,
            names_a_pod: false,
        }
    }

    /// From the JSON of Docker, journalctl, stern, Fluent Bit or a log service.
    pub fn of_json(Found { prefix, record, .. }: &Found<'_>) -> Option<Self> {
        let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(record).ok()?;
        let field = |names: &[&str]| names.iter().find_map(|name| fields.get(*name)).map(|raw| raw.get());
        let raw = field(&["log", "MESSAGE", "message", "Message", "msg", "textPayload", "jsonPayload", "line"])?;
        let mut text: Vec<u8> = match raw.as_bytes() {
            b"\"\"" if !fields.contains_key("stream") && field(&["level"]).is_some() => return None,
            [b'"', ..] => serde_json::from_str::<String>(raw).ok()?.into(),
            // journalctl's form for text with control characters.
            [b'[', ..] => serde_json::from_str(raw).ok()?,
            [b'{', ..] => raw.into(),
            _ => return None,
        };
        let has_newline = text.pop_if(|byte| *byte == b'\n').is_some();
        let is_docker = fields.keys().all(|name| matches!(name.as_str(), "log" | "stream" | "time" | "attrs"))
            && fields.contains_key("stream");
        let has_more = field(&["logtag", "_p"]) == Some("\"P\"")
            || field(&["CONTAINER_PARTIAL_MESSAGE"]) == Some("\"true\"")
            || field(&["partial_last"]) == Some("\"false\"");
        let stream = field(&["stream", "source", "PRIORITY"]).unwrap_or_default();
        let container = field(&["CONTAINER_ID", "container_id", "kubernetes", "attrs"]).unwrap_or_default();
        Some(Self {
            text: text.into(),
            stream: [prefix, container.as_bytes(), stream.as_bytes()].concat(),
            is_last: !has_more && (has_newline || !is_docker),
            has_more,
            is_stored: !stream.is_empty(),
            is_stderr: stream == "\"stderr\"",
            has_level: field(&["level", "Level", "severity"]).is_some()
                && field(&["textPayload", "jsonPayload"]).is_none(),
            names_a_pod: fields.contains_key("podName"),
        })
    }
}

/// A line of which some parts have come.
pub struct Begun {
    /// The number of the line that held the first.
    pub line: u64,
    pub text: Vec<u8>,
    /// If so, `text` is only its start.
    pub is_too_long: bool,
    pub has_more: bool,
}

pub enum Joined<'a> {
    Alone(Cow<'a, [u8]>),
    Ended(Begun),
    NotYet,
    NoRoom,
}

#[derive(Default)]
pub struct Parts {
    by_stream: BTreeMap<Vec<u8>, Begun>,
    bytes: usize,
}

impl Parts {
    pub fn add<'a>(&mut self, part: Part<'a>, line: u64) -> Joined<'a> {
        let bytes = |begun: &Begun| LINE_BYTES + part.stream.len() + begun.text.len();
        let mut begun = match self.by_stream.remove(&part.stream) {
            Some(begun) => {
                self.bytes -= bytes(&begun);
                begun
            }
            None if part.is_last => return Joined::Alone(part.text),
            None if self.bytes + part.stream.len() > MAX_BYTES => return Joined::NoRoom,
            None => Begun { line, text: Vec::new(), is_too_long: false, has_more: false },
        };
        let length = begun.text.len() + part.text.len();
        begun.is_too_long |= length > MAX_LINE || self.bytes + length > MAX_BYTES;
        begun.has_more = part.has_more;
        if !begun.is_too_long {
            begun.text.extend_from_slice(&part.text);
        }
        if part.is_last {
            return Joined::Ended(begun);
        }
        self.bytes += bytes(&begun);
        self.by_stream.insert(part.stream, begun);
        Joined::NotYet
    }

    /// A line that had not ended when the log did.
    pub fn pop(&mut self) -> Option<Begun> {
        self.by_stream.pop_first().map(|(_, begun)| begun)
    }
}
