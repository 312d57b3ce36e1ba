//! From a log line to the request that it records.

use std::borrow::Cow;

use tidegate::classify::attribute::Value;
use tidegate::sim::{Request, Response};
use tidegate::units::{Span, Time};

use super::columns::*;
use super::formats::{self, Row};
use super::json::Json;
use super::prefix::{Format, Found};
use crate::offline;

/// A request, with only the values that the policy reads.
pub struct Entry {
    pub time: Time,
    /// The log's number and the line's.
    pub origin: (u32, u64),
    /// Zero if there was no response.
    pub status: u16,
    /// How long the upstream had it, which is without any delay of Tidegate's.
    pub upstream_time: Span,
    /// For each of the columns' feeds, a length (4 bytes) and a value.
    values: Vec<u8>,
}

impl Entry {
    /// The memory that it takes in a table that is half full.
    pub fn bytes(&self) -> usize {
        2 * size_of::<Self>() + self.values.capacity()
    }

    /// Keeps only the response's values.
    pub fn forget_request(&mut self, columns: &Columns) {
        let kept = self.slots(columns).map(|(target, value)| if target.is_of_response() { value } else { &[] });
        self.values = packed(kept);
    }

    fn slots<'a>(&'a self, columns: &'a Columns) -> impl Iterator<Item = (&'a Target, &'a [u8])> + Clone {
        let mut rest = self.values.as_slice();
        columns.feeds.iter().map_while(move |(_, target)| {
            let (length, after) = rest.split_first_chunk()?;
            let value;
            (value, rest) = after.split_at(u32::from_le_bytes(*length) as usize);
            Some((target, value))
        })
    }

    pub fn values<'a>(&'a self, columns: &'a Columns) -> impl Iterator<Item = (&'a Target, &'a [u8])> {
        self.slots(columns).filter(|(_, value)| !value.is_empty())
    }

    pub fn write_request(&self, columns: &Columns, request: &mut Request) {
        request.clear();
        for (target, value) in self.values(columns) {
            match target {
                Target::Header(name) => request.headers.add(name, value),
                Target::Cookie(name) => request.headers.add("cookie", [name.as_bytes(), b"=", value].concat()),
                Target::Attribute(name) => request.attributes.add(name.clone(), offline::attribute_value(value)),
                Target::ResponseHeader(_) | Target::ResponseAttribute(_) => {}
            }
        }
    }

    pub fn response(&self, columns: &Columns) -> Response {
        let mut response = Response::new(self.status);
        for (target, value) in self.values(columns) {
            match target {
                Target::ResponseHeader(name) => response.headers.add(name, value),
                Target::ResponseAttribute(name) => response.attributes.add(name.clone(), Value::Text(value.into())),
                _ => {}
            }
        }
        response
    }
}

fn packed<'a>(values: impl Iterator<Item = &'a [u8]> + Clone) -> Vec<u8> {
    let mut packed = Vec::with_capacity(values.clone().map(|value| value.len() + 4).sum());
    for value in values {
        packed.extend_from_slice(&(value.len() as u32).to_le_bytes());
        packed.extend_from_slice(value);
    }
    packed
}

pub const UNKNOWN: &str = "not JSON, the combined format, or the default format of Envoy or HAProxy";

/// Why a record could not be read.
pub struct Fault {
    pub cause: String,
    /// If not, it may be JSON that holds a line.
    pub is_request: bool,
}

impl<T: Into<String>> From<T> for Fault {
    fn from(cause: T) -> Self {
        Self { cause: cause.into(), is_request: true }
    }
}

/// Reads the records of one log.
pub struct Parser {
    trusted_hops: usize,
    json: Json,
    /// The last time that was read, since many lines share one.
    last_time: (Vec<u8>, Time),
    /// For each column that is needed, whether any request has had a field for it.
    pub carried: Vec<bool>,
    /// The requests that had no usable client address.
    pub without_address: u64,
}

impl Parser {
    pub fn new(columns: &Columns, trusted_hops: usize) -> Self {
        let (carried, last_time) = (vec![false; columns.all.len()], Default::default());
        Self { trusted_hops, json: Json::default(), last_time, carried, without_address: 0 }
    }

    /// `None` for a sound line about something that would never have reached the filter.
    pub fn parse(&mut self, found: &Found<'_>, columns: &Columns, origin: (u32, u64)) -> Result<Option<Entry>, Fault> {
        let (text, mut row);
        row = Row::new(columns.all.len());
        let line = found.record.trim_ascii();
        let is_request = match found.format {
            Format::Json => {
                text = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Cow::Borrowed);
                self.json.read(found.prefix, &text, columns, &mut row).map_err(|error| format!("not JSON: {error}"))?
            }
            Format::Envoy => {
                formats::envoy(line, &mut row).map(|()| true).ok_or("not in the default format of Envoy or Istio")?
            }
            Format::Combined => formats::combined(line, &mut row).map(|()| true).ok_or("not in the combined format")?,
            Format::HaProxy => formats::haproxy(line, &mut row).ok_or("not in HAProxy's HTTP format")?,
            Format::Cri | Format::Unknown => return Err(UNKNOWN.into()),
        };
        if !is_request {
            return Ok(None);
        }
        if let Some(column) = [TIME, METHOD, PATH].into_iter().find(|column| row.values[*column].is_none()) {
            let name = &columns.all[column].name;
            return Err(Fault {
                cause: format!("no field for the request's {name}; name one with --field {name}=FIELD"),
                is_request: row.values[METHOD].is_some() && [PATH, STATUS].iter().any(|it| row.values[*it].is_some()),
            });
        }
        let mut time = self.time(row.get(TIME).unwrap_or_default())?;
        let status = number(&row, STATUS, columns)?.unwrap_or(200.0) as u16;
        let details = row.get(DETAILS).unwrap_or_default();
        if row.get(METHOD).is_none() || details == b"cors_response" || details.starts_with(b"jwt_authn_access_denied") {
            return Ok(None);
        }
        let micros = match number(&row, DURATION, columns) {
            Ok(units) => units.unwrap_or(0.0) * row.millis_per_unit * 1e3,
            Err(cause) => with_units(row.get(DURATION).unwrap_or_default()).ok_or(cause)?,
        };
        if row.is_timed_at_end {
            time = Time(time.0.saturating_sub(micros.round() as u64));
        }
        let delay = number(&row, DELAY, columns).ok().flatten().unwrap_or(0.0) * 1e6;
        self.resolve(&mut row);
        for column in columns.needs.iter().flat_map(|need| &need.columns) {
            self.carried[*column] |= row.values[*column].is_some();
        }
        let values = packed(columns.feeds.iter().map(|(column, _)| row.get(*column).unwrap_or_default()));
        Ok(Some(Entry { time, origin, status, upstream_time: Span((micros - delay) as u64).min(Span::DAY), values }))
    }

    /// Works out what Envoy would have: the path and host of an absolute URL, and the client's address.
    fn resolve(&mut self, row: &mut Row<'_>) {
        if let (Some(host), path) = split_target(row.get(PATH).unwrap_or_default()) {
            let (host, path) = (host.to_vec(), [b"/", path.strip_prefix(b"/").unwrap_or(path)].concat());
            row.set(HOST, host);
            row.set(PATH, path);
        }
        if !self.carried[QUERY] && row.get(PATH).is_some_and(|path| memchr::memchr(b'?', path).is_some()) {
            self.carried[QUERY] = true;
        }
        // Traefik gives X-Forwarded-For in place of the client, and some formats for Apache do.
        if let Some(list) = row.values[ADDRESS].take_if(|address| address.contains(&b',')) {
            row.set(FORWARDED_FOR, list);
        }
        if row.get(ADDRESS).is_none() || self.trusted_hops > 0 {
            let mut entries = row.get(FORWARDED_FOR).into_iter().flat_map(|list| list.rsplit(|byte| *byte == b','));
            // Envoy's own logs have the peer as the last entry. Those of nginx have it apart.
            let peer = row.get(ADDRESS).map(without_port);
            let apart = peer.is_some() && entries.clone().next().map(<[u8]>::trim_ascii) != peer;
            let client = entries.nth(self.trusted_hops - usize::from(apart));
            if let Some(client) = client.map(|client| client.trim_ascii().to_vec()) {
                row.set(ADDRESS, client);
            }
        }
        // This tells an address from a host name or a socket's path. The filter's own parser does the rest.
        let is_address = |text: &[u8]| {
            let is_usual = |byte: &&u8| matches!(byte, b'0'..=b':' | b'.' | b'a'..=b'f' | b'A'..=b'F' | b'[' | b']');
            text.iter().find(|byte| !is_usual(byte)).is_none_or(|byte| *byte == b'%')
        };
        self.without_address += u64::from(!row.get(ADDRESS).is_some_and(is_address));
    }

    fn time(&mut self, text: &[u8]) -> Result<Time, String> {
        if self.last_time.0 != text || text.is_empty() {
            self.last_time.1 = time(text).ok_or_else(|| {
                format!(
                    "{:?} is not a time with a zone, such as 2026-01-05T12:00:00Z",
                    tidegate::classify::one_line(text)
                )
            })?;
            text.clone_into(&mut self.last_time.0);
        }
        Ok(self.last_time.1)
    }
}

/// The authority, if any, and the rest of a request's target. A URL parser would tidy the bytes that the filter must see.
fn split_target(target: &[u8]) -> (Option<&[u8]>, &[u8]) {
    let scheme = if target.starts_with(b"/") { None } else { memchr::memmem::find(target, b"://") };
    let Some(rest) = scheme.map(|end| &target[end + 3..]) else { return (None, target) };
    let (authority, path) = rest.split_at(memchr::memchr3(b'/', b'?', b'#', rest).unwrap_or(rest.len()));
    (authority.rsplit(|byte| *byte == b'@').next(), path)
}

fn without_port(address: &[u8]) -> &[u8] {
    match address.strip_prefix(b"[") {
        Some(rest) => &rest[..memchr::memchr(b']', rest).unwrap_or(rest.len())],
        None if address.iter().filter(|byte| **byte == b':').count() == 1 => {
            address.split(|byte| *byte == b':').next().unwrap_or_default()
        }
        None => address,
    }
}

fn number(row: &Row<'_>, column: usize, columns: &Columns) -> Result<Option<f64>, String> {
    let parse = |text: &[u8]| {
        let digit = |sum: f64, byte: &u8| byte.is_ascii_digit().then(|| sum * 10.0 + f64::from(byte - b'0'));
        let decimal = || str::from_utf8(text).ok()?.parse::<f64>().ok().filter(|number| *number >= 0.0);
        let number = text.iter().try_fold(0.0, digit).or_else(decimal);
        number.ok_or_else(|| {
            format!("its {} is {:?}, not a number", columns.all[column].name, tidegate::classify::one_line(text))
        })
    };
    row.get(column).map(parse).transpose()
}

/// The microseconds in a duration such as `1.5ms`.
fn with_units(text: &[u8]) -> Option<f64> {
    let duration = str::from_utf8(text).ok()?.parse::<jiff::SignedDuration>().ok()?;
    (!duration.is_negative()).then(|| duration.as_secs_f64() * 1e6)
}

/// RFC 3339, the combined format's `05/Jan/2026:12:00:00 +0100`, Caddy's `2026/01/05 12:00:00` in UTC, or Unix time.
fn time(text: &[u8]) -> Option<Time> {
    let text = str::from_utf8(text).ok()?;
    let micros = match text.as_bytes() {
        [_, _, b'/', ..] => jiff::Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", text).ok()?.as_microsecond(),
        [_, _, _, _, b'-', ..] => text.parse::<jiff::Timestamp>().ok()?.as_microsecond(),
        [_, _, _, _, b'/', ..] => (text.replace('/', "-") + "Z").parse::<jiff::Timestamp>().ok()?.as_microsecond(),
        _ => match text.parse::<f64>().ok()? {
            seconds @ 1e9..1e10 => (seconds * 1e6).round() as i64,
            millis @ 1e12..1e13 => (millis * 1e3).round() as i64,
            micros @ 1e15..1e16 => micros as i64,
            nanos @ 1e18..1e19 => (nanos / 1e3).round() as i64,
            _ => return None,
        },
    };
    u64::try_from(micros).ok().map(Time)
}
