//! Lines that are JSON objects: flat ones, and the nested ones of Caddy and Kong.

use std::borrow::Cow;
use std::fmt;

use memchr::memchr;
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::columns::*;
use super::formats::Row;

/// How many fields a log's layout holds, and the longest name in it. Others are looked up on every line.
const MAX_LAYOUT: usize = 256;

/// A field that says more than its value.
#[derive(Clone, Copy, PartialEq)]
enum Sign {
    None,
    /// An object whose fields are read as `NAME.FIELD`, or else nginx's `$request`.
    Nest,
    /// A header's value, or a list of them.
    Header,
    Traefik,
    NestedMethod,
    Ts,
    Logger,
    /// nginx's `$request_time`.
    Seconds,
}

#[derive(Clone)]
struct Field {
    /// Its object's name, with a dot.
    parent: Box<str>,
    name: Box<str>,
    /// Columns, each with this field's rank.
    fills: Vec<(usize, usize)>,
    sign: Sign,
}

impl Field {
    fn new(parent: &str, name: &str, columns: &Columns) -> Self {
        let path = format!("{parent}{name}");
        let mut fills = columns.filled_by(&path).to_vec();
        let headers = [
            ("header", ["request.headers.", "request_"]),
            ("response", ["resp_headers.", "response.headers."]),
            ("response", ["downstream_", "origin_"]),
        ];
        let header = headers.iter().find_map(|(side, starts)| {
            let header = starts.iter().find_map(|start| path.strip_prefix(start))?;
            // Traefik's are flat, and have capitals, which nginx's `request_time` has not.
            (!parent.is_empty() || header.starts_with(char::is_uppercase)).then(|| format!("{side}:{header}"))
        });
        fills.extend(header.iter().flat_map(|name| columns.filled_by(name)));
        let sign = match path.as_str() {
            "RequestMethod" => Sign::Traefik,
            "request.method" => Sign::NestedMethod,
            "ts" => Sign::Ts,
            "logger" => Sign::Logger,
            "request_time" if fills.is_empty() => Sign::Seconds,
            _ if header.is_some() && !fills.is_empty() => Sign::Header,
            _ if columns.is_nest(&path) => Sign::Nest,
            _ => Sign::None,
        };
        Self { parent: parent.into(), name: name.into(), fills, sign }
    }
}

/// What a line's fields say of its writer.
#[derive(Default)]
struct Signs<'a> {
    is_traefik: bool,
    is_nested: bool,
    has_ts: bool,
    logger: Option<Cow<'a, [u8]>>,
    request: Option<Cow<'a, [u8]>>,
    seconds: Option<Cow<'a, [u8]>>,
}

#[derive(Default)]
pub struct Json {
    /// The field that was last seen at each position. A log's lines nearly all agree.
    layout: Vec<Field>,
    position: usize,
    /// For each column, the rank of the field that filled it.
    ranks: Vec<usize>,
}

struct Fields<'s, 'a> {
    json: &'s mut Json,
    columns: &'s Columns,
    row: &'s mut Row<'a>,
    signs: &'s mut Signs<'a>,
    parent: &'s str,
}

#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Json {
    /// Says whether it may be a request. `prefix` is what came before it in its line.
    pub fn read<'a>(
        &mut self,
        prefix: &'a [u8],
        line: &'a str,
        columns: &Columns,
        row: &mut Row<'a>,
    ) -> serde_json::Result<bool> {
        self.ranks.clear();
        self.ranks.resize(columns.all.len(), usize::MAX);
        self.position = 0;
        let mut signs = Signs::default();
        Fields { json: self, columns, row, signs: &mut signs, parent: "" }.read(line)?;
        if signs.is_traefik {
            row.millis_per_unit = 1e-6;
        }
        if let Some(request) = signs.request.filter(|_| row.values[METHOD].is_none() || row.values[PATH].is_none()) {
            row.set_request(&request, |target| target.to_vec().into());
        }
        let is_number = |text: &Cow<'_, [u8]>| text.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.'));
        if let Some(seconds) = signs.seconds.filter(|text| row.values[DURATION].is_none() && is_number(text)) {
            row.set(DURATION, seconds);
            row.millis_per_unit = 1e3;
        }
        if signs.is_nested && !signs.has_ts {
            // Caddy's console format has the time, the level, the logger and the message first, with tabs between.
            let mut before = prefix.rsplit(|byte| *byte == b'\t').skip(2);
            if let (Some(logger), Some(time)) = (before.next(), before.nth(1)) {
                let date = (0..time.len()).rfind(|at| super::prefix::has_shape(&time[*at..], "0000/00/00 "));
                let word = || time.rsplit(|byte| *byte == b' ').next().unwrap_or_default();
                row.set(TIME, date.map_or_else(word, |at| &time[at..]));
                (signs.logger, signs.has_ts) = (Some(logger.into()), true);
            }
        }
        if signs.has_ts && signs.is_nested {
            (row.millis_per_unit, row.is_timed_at_end) = (1e3, true);
        }
        // Caddy logs a request again when it fails, and logs calls to its own API.
        let is_other = |name: &[u8]| !name.starts_with(b"http.log.access") && (signs.is_nested || name == b"admin.api");
        Ok(!(signs.has_ts && signs.logger.is_some_and(|name| is_other(&name))))
    }

    /// Puts the field next in the layout, if there is room. Some writers leave blank fields out, and some shuffle them.
    #[inline]
    fn place(&mut self, parent: &str, name: &str, columns: &Columns) -> bool {
        let (layout, position) = (&mut self.layout, self.position);
        if position >= MAX_LAYOUT || name.len() > MAX_LAYOUT {
            return false;
        }
        let is_it = |own: &Field| {
            *own.name == *name && own.parent.len() == parent.len() && (parent.is_empty() || *own.parent == *parent)
        };
        match layout.iter().skip(position).position(is_it) {
            Some(0) => {}
            Some(ahead) => layout.swap(position, position + ahead),
            None => {
                layout.truncate(MAX_LAYOUT - 1);
                layout.insert(position, Field::new(parent, name, columns));
            }
        }
        self.position += 1;
        true
    }
}

impl<'a> Fields<'_, 'a> {
    fn read(self, object: &'a str) -> serde_json::Result<()> {
        let mut input = serde_json::Deserializer::from_str(object);
        input.deserialize_map(self)?;
        input.end()
    }
}

impl<'a> Visitor<'a> for Fields<'_, 'a> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut fields: A) -> Result<(), A::Error> {
        let Self { json, columns, row, signs, parent } = self;
        while let Some(Text(name)) = fields.next_key()? {
            let apart;
            let field = if json.place(parent, &name, columns) {
                &json.layout[json.position - 1]
            } else {
                apart = Field::new(parent, &name, columns);
                &apart
            };
            if field.fills.is_empty() && field.sign == Sign::None {
                fields.next_value::<IgnoredAny>()?;
                continue;
            }
            let raw = fields.next_value::<&RawValue>()?.get();
            let mut value = value(raw).map_err(Error::custom)?;
            let is_nest = field.sign == Sign::Nest && raw.starts_with('{');
            match field.sign {
                Sign::None => {}
                Sign::Nest if name == "request" && !is_nest => signs.request = Some(value.clone()),
                Sign::Nest => {}
                Sign::Header => {
                    if let Ok(lines) = serde_json::from_str::<Vec<String>>(raw) {
                        value = lines
                            .join(if name.eq_ignore_ascii_case("cookie") { "; " } else { ", " })
                            .into_bytes()
                            .into();
                    }
                    // A credential that the proxy kept out of its log is one that the log lacks.
                    if raw == "[]" || *value == *b"REDACTED" {
                        continue;
                    }
                }
                Sign::Traefik => signs.is_traefik = true,
                Sign::NestedMethod => signs.is_nested = true,
                Sign::Ts => signs.has_ts = true,
                Sign::Logger => signs.logger = Some(value.clone()),
                Sign::Seconds => signs.seconds = Some(value.clone()),
            }
            for &(column, rank) in &field.fills {
                // A blank field gives way to any other.
                let rank = if value.is_empty() || *value == *b"-" { usize::MAX } else { rank };
                // Kong's route is an object, with the name inside.
                if rank <= json.ranks[column] && !(is_nest && column == ROUTE) {
                    json.ranks[column] = rank;
                    row.set(column, value.clone());
                }
            }
            if is_nest {
                let parent = &format!("{parent}{name}.");
                Fields { json, columns, row, signs, parent }.read(raw).map_err(Error::custom)?;
            }
        }
        Ok(())
    }
}

/// A string's text, nothing for null, and the JSON of anything else.
#[inline]
fn value(raw: &str) -> serde_json::Result<Cow<'_, [u8]>> {
    Ok(match raw.as_bytes() {
        b"null" => Cow::Borrowed(b""),
        [b'"', inner @ .., b'"'] if memchr(b'\\', inner).is_none() => inner.into(),
        [b'"', ..] => serde_json::from_str::<String>(raw)?.into_bytes().into(),
        other => other.into(),
    })
}
