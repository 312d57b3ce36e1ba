//! The formats of a log line. Each fills a [`Row`], and none interprets a value.

use std::borrow::Cow;
use std::fmt;

use memchr::{memchr, memchr2, memmem};
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::columns::*;

/// A value for each column: `None` if the line has no such field, and empty if the field is blank.
pub struct Row<'a>(pub Vec<Option<Cow<'a, [u8]>>>);

impl<'a> Row<'a> {
    #[inline]
    pub fn set(&mut self, column: usize, value: impl Into<Cow<'a, [u8]>>) {
        let value = value.into();
        self.0[column] = Some(if *value == *b"-" { Cow::Borrowed(b"") } else { value });
    }

    pub fn get(&self, column: usize) -> Option<&[u8]> {
        self.0[column].as_deref().filter(|value| !value.is_empty())
    }

    /// `GET /path HTTP/1.1`. Anything else leaves the method blank.
    fn set_request(&mut self, line: &'a [u8]) {
        let (method, rest) = split(line, b' ').unwrap_or_default();
        let is_word = method.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'-');
        let protocol =
            memchr::memrchr(b' ', rest).filter(|at| rest[at + 1..].starts_with(b"HTTP") || rest.ends_with(b" -"));
        self.set(METHOD, if is_word { method } else { b"" });
        self.set(PATH, unescaped(&rest[..protocol.unwrap_or(rest.len())]));
    }
}

fn split(text: &[u8], at: u8) -> Option<(&[u8], &[u8])> {
    memchr(at, text).map(|index| (&text[..index], &text[index + 1..]))
}

/// Whether the end of a line's time, and the start of its request, are somewhere in `text`.
fn has_time(text: &[u8]) -> bool {
    memchr::memchr_iter(b']', text).any(|at| text[at..].starts_with(b"] \""))
}

fn words(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split(|byte| *byte == b' ').filter(|word| !word.is_empty())
}

/// Undoes the `\x22` of nginx and the `\"` of Apache.
fn unescaped(text: &[u8]) -> Cow<'_, [u8]> {
    let (mut out, mut rest) = (Vec::new(), text);
    while let Some((before, after)) = split(rest, b'\\') {
        let hex = || u8::from_str_radix(str::from_utf8(after.strip_prefix(b"x")?.get(..2)?).ok()?, 16).ok();
        let (byte, length) = match after.first() {
            Some(&byte @ (b'"' | b'\\')) => (byte, 1),
            _ => hex().map_or((b'\\', 0), |byte| (byte, 3)),
        };
        out.extend_from_slice(before);
        out.push(byte);
        rest = &after[length..];
    }
    if out.is_empty() { text.into() } else { [&out, rest].concat().into() }
}

/// What is inside the quotes at the start of `text`, and what follows them.
fn quoted(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let (inner, mut at) = (text.trim_ascii_start().strip_prefix(b"\"")?, 0);
    loop {
        at += memchr2(b'"', b'\\', inner.get(at..)?)?;
        if inner[at] == b'"' {
            return Some((&inner[..at], &inner[at + 1..]));
        }
        at += 2;
    }
}

/// `ADDRESS - USER [TIME] "REQUEST" STATUS BYTES "REFERER" "AGENT"`, of nginx and Apache. The last two may be
/// missing, X-Forwarded-For may follow them, and a virtual host may come first.
pub fn combined<'a>(line: &'a [u8], row: &mut Row<'a>) -> Option<()> {
    let (head, rest) = split(line, b'[')?;
    let mut head = words(head);
    let (first, second) = (head.next()?, head.next()?);
    let has_host = second != b"-" && str::from_utf8(second).is_ok_and(|text| text.parse::<std::net::IpAddr>().is_ok());
    if has_host {
        row.set(HOST, first);
    }
    row.set(ADDRESS, if has_host { second } else { first });
    let (time, rest) = split(rest, b']')?;
    row.set(TIME, time);
    let (request, rest) = quoted(rest)?;
    row.set_request(request);
    let (numbers, mut rest) = rest.split_at(memchr(b'"', rest).unwrap_or(rest.len()));
    let mut numbers = words(numbers);
    row.set(STATUS, numbers.next()?);
    row.set(BYTES_OUT, numbers.next()?);
    for column in [REFERER, USER_AGENT, FORWARDED_FOR] {
        let Some((value, after)) = quoted(rest) else { break };
        row.set(column, unescaped(value));
        rest = after;
    }
    // More fields may follow, but not one that was cut short, and not the start of another line.
    let is_cut = rest.trim_ascii().starts_with(b"\"") && quoted(rest).is_none();
    (!is_cut && !has_time(rest) && !numbers.any(|word| word.ends_with(b"]"))).then_some(())
}

/// The default text formats of Envoy and of Istio, which has more fields in the middle and at the end.
/// Neither escapes anything, so the fields around the user agent are found from both sides.
pub fn envoy<'a>(line: &'a [u8], row: &mut Row<'a>) -> Option<()> {
    let (time, rest) = split(line.strip_prefix(b"[")?, b']')?;
    row.set(TIME, time);
    let rest = rest.strip_prefix(b" \"")?;
    // A path may hold a quote, but no space.
    let protocol = memchr::memchr_iter(b' ', rest).nth(1)?;
    let (request, rest) = rest.split_at(protocol + memchr(b'"', &rest[protocol..])?);
    row.set_request(request);
    let (mut numbers, mut rest) = split(&rest[1..], b'"')?;
    let mut middle = words(numbers);
    row.set(STATUS, middle.next()?);
    let third = middle.nth(1)?;
    let is_istio = !third[0].is_ascii_digit();
    if is_istio {
        row.set(DETAILS, third);
        (numbers, rest) = split(&rest[memmem::find(rest, b"\" ")? + 1..], b'"')?;
    }
    let mut numbers = words(numbers).rev().skip(1);
    for column in [DURATION, BYTES_OUT, BYTES_IN] {
        row.set(column, numbers.next()?);
    }
    let (forwarded_for, rest) = split(rest, b'"')?;
    row.set(FORWARDED_FOR, forwarded_for);
    let mut fields = rest.strip_prefix(b" \"")?.rsplitn(8, |byte| *byte == b'"');
    let mut tail = words(fields.next()?).skip(3);
    row.set(HOST, fields.nth(2)?);
    row.set(REQUEST_ID, fields.nth(1)?);
    // Two lines that ran together would otherwise pass for one with a long user agent.
    row.set(USER_AGENT, fields.nth(1).filter(|agent| !has_time(agent))?);
    if is_istio {
        row.set(ADDRESS, tail.next()?);
        row.set(ROUTE, tail.nth(1).unwrap_or_default());
    }
    Some(())
}

/// How many fields a log's layout holds, and the longest name in it. Others are looked up on every line.
const MAX_LAYOUT: usize = 256;

/// Reads lines that are JSON objects.
#[derive(Default)]
pub struct Json {
    /// The field that was last seen at each position, and what it fills. A log's lines nearly all agree.
    layout: Vec<(String, Vec<(usize, usize)>)>,
    /// For each column, the rank of the field that filled it.
    ranks: Vec<usize>,
}

struct Fields<'s, 'a>(&'s mut Json, &'s Columns, &'s mut Row<'a>);

#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Json {
    pub fn read<'a>(&mut self, line: &'a str, columns: &Columns, row: &mut Row<'a>) -> serde_json::Result<()> {
        self.ranks.clear();
        self.ranks.resize(columns.all.len(), usize::MAX);
        let mut input = serde_json::Deserializer::from_str(line);
        input.deserialize_map(Fields(self, columns, row))?;
        input.end()
    }
}

impl<'a> Visitor<'a> for Fields<'_, 'a> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut fields: A) -> Result<(), A::Error> {
        let (Self(Json { layout, ranks }, columns, row), mut position) = (self, 0);
        while let Some(Text(name)) = fields.next_key()? {
            // Some writers leave blank fields out, and some shuffle them all.
            let known = layout.iter().skip(position).position(|(own, _)| *own == name);
            let filled = if position < MAX_LAYOUT && name.len() <= MAX_LAYOUT {
                match known {
                    Some(ahead) => layout.swap(position, position + ahead),
                    None => {
                        layout.truncate(MAX_LAYOUT - 1);
                        layout.insert(position, (name.as_ref().into(), columns.filled_by(&name).to_vec()));
                    }
                }
                position += 1;
                &layout[position - 1].1
            } else {
                columns.filled_by(&name)
            };
            if filled.is_empty() {
                fields.next_value::<IgnoredAny>()?;
                continue;
            }
            let value = value(fields.next_value()?).map_err(serde::de::Error::custom)?;
            for &(column, rank) in filled {
                // A blank field gives way to any other.
                let rank = if value.is_empty() || *value == *b"-" { usize::MAX } else { rank };
                if rank <= ranks[column] {
                    ranks[column] = rank;
                    row.set(column, value.clone());
                }
            }
        }
        Ok(())
    }
}

/// A string's text, nothing for null, and the JSON of anything else.
fn value(raw: &RawValue) -> serde_json::Result<Cow<'_, [u8]>> {
    Ok(match raw.get().as_bytes() {
        b"null" => Cow::Borrowed(b""),
        [b'"', inner @ .., b'"'] if memchr(b'\\', inner).is_none() => inner.into(),
        [b'"', ..] => serde_json::from_str::<String>(raw.get())?.into_bytes().into(),
        other => other.into(),
    })
}
