//! The text formats of a record. Each fills a [`Row`], and none interprets a value.

use std::borrow::Cow;

use memchr::{memchr, memchr2, memmem};

use super::columns::*;

pub struct Row<'a> {
    /// A value for each column: `None` if the line has no such field, and empty if the field is blank.
    pub values: Vec<Option<Cow<'a, [u8]>>>,
    /// For the duration.
    pub millis_per_unit: f64,
    /// Whether the time is that of the response's end.
    pub is_timed_at_end: bool,
}

impl<'a> Row<'a> {
    pub fn new(columns: usize) -> Self {
        let values = std::iter::repeat_with(|| None).take(columns).collect();
        Self { values, millis_per_unit: 1.0, is_timed_at_end: false }
    }

    #[inline]
    pub fn set(&mut self, column: usize, value: impl Into<Cow<'a, [u8]>>) {
        let value = value.into();
        self.values[column] = Some(if *value == *b"-" { Cow::Borrowed(b"") } else { value });
    }

    pub fn get(&self, column: usize) -> Option<&[u8]> {
        self.values[column].as_deref().filter(|value| !value.is_empty())
    }

    /// `GET /path HTTP/1.1`. Anything else leaves the method blank.
    pub fn set_request<'t>(&mut self, line: &'t [u8], keep: impl Fn(&'t [u8]) -> Cow<'a, [u8]>) {
        let (method, rest) = split(line, b' ').unwrap_or_default();
        let is_word = method.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'-');
        let protocol =
            memchr::memrchr(b' ', rest).filter(|at| rest[at + 1..].starts_with(b"HTTP") || rest.ends_with(b" -"));
        self.set(METHOD, keep(if is_word { method } else { b"" }));
        self.set(PATH, keep(&rest[..protocol.unwrap_or(rest.len())]));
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

fn hex(text: &[u8]) -> Option<u8> {
    u8::from_str_radix(str::from_utf8(text.get(..2)?).ok()?, 16).ok()
}

/// Undoes the `\x22` of nginx and the `\"` of Apache.
#[inline]
fn unescaped(text: &[u8]) -> Cow<'_, [u8]> {
    unescaped_by(b'\\', text, |after| match after {
        [byte @ (b'"' | b'\\'), ..] => Some((*byte, 1)),
        _ => Some((hex(after.strip_prefix(b"x")?)?, 3)),
    })
}

/// `read` gives the byte that the text after a `mark` stands for, and that text's length.
#[inline]
fn unescaped_by(mark: u8, text: &[u8], read: impl Fn(&[u8]) -> Option<(u8, usize)>) -> Cow<'_, [u8]> {
    let (mut out, mut rest) = (Vec::new(), text);
    while let Some((before, after)) = split(rest, mark) {
        let (byte, length) = read(after).unwrap_or((mark, 0));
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
/// missing, X-Forwarded-For or a proxy's own fields may follow them, and a virtual host may come first.
pub fn combined<'a>(line: &'a [u8], row: &mut Row<'a>) -> Option<()> {
    let (before, rest) = split(line, b'[')?;
    let mut head = words(before);
    let (first, second) = (head.next()?, head.next()?);
    if first.ends_with(b",") {
        row.set(ADDRESS, &before[..memmem::find(before, b" - ")?]);
    } else if second != b"-" && str::from_utf8(second).is_ok_and(|text| text.parse::<std::net::IpAddr>().is_ok()) {
        row.set(HOST, first);
        row.set(ADDRESS, second);
    } else {
        row.set(ADDRESS, first);
    }
    let (mut time, mut rest) = split(rest, b']')?;
    // Older releases of ingress-nginx give the client again, in brackets.
    if rest.starts_with(b" - ") {
        (time, rest) = split(split(rest, b'[')?.1, b']')?;
    }
    row.set(TIME, time);
    let (request, rest) = quoted(rest)?;
    row.set_request(request, unescaped);
    let (numbers, mut rest) = rest.split_at(memchr(b'"', rest).unwrap_or(rest.len()));
    let mut numbers = words(numbers);
    row.set(STATUS, numbers.next()?);
    row.set(BYTES_OUT, numbers.next()?);
    for column in [REFERER, USER_AGENT, FORWARDED_FOR] {
        let Some((value, after)) = quoted(rest) else { break };
        row.set(column, unescaped(value));
        rest = after;
    }
    if !rest.is_empty() {
        proxy_fields(rest, row);
    }
    // More fields may follow, but not one that was cut short, and not the start of another line.
    let is_cut = rest.trim_ascii().starts_with(b"\"") && quoted(rest).is_none();
    (!is_cut && !has_time(rest) && !numbers.any(|word| word.ends_with(b"]"))).then_some(())
}

/// What Traefik, ingress-nginx and HAProxy add to the combined format.
fn proxy_fields<'a>(text: &'a [u8], row: &mut Row<'a>) -> Option<()> {
    let is_number = |word: &&[u8]| !word.is_empty() && word.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.'));
    let mut fields = words(text);
    let (first, second, third) = (fields.next().filter(is_number)?, fields.next()?, fields.next()?);
    match (second[0], third[0]) {
        // COUNT "ROUTER" "SERVER" 3ms
        (b'"', _) => {
            row.set(DURATION, fields.next_back()?.strip_suffix(b"ms").filter(is_number)?);
            row.set(ROUTE, quoted(second)?.0);
        }
        // LENGTH SECONDS [UPSTREAM] …
        (_, b'[') if is_number(&second) => {
            row.set(BYTES_IN, first);
            row.set(DURATION, second);
            row.millis_per_unit = 1e3;
        }
        // PORT MILLISECONDS "FRONTEND" "BACKEND" "SERVER", and five timers
        (_, b'"') if is_number(&second) => row.set(DURATION, fields.nth(6).filter(is_number)?),
        _ => {}
    }
    Some(())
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
    row.set_request(request, unescaped);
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

/// HAProxy's `option httplog` and `httpslog`: `CLIENT:PORT [TIME] FRONTEND BACKEND/SERVER TIMERS STATUS BYTES … "REQUEST"`.
/// Says whether it is a request, and not a TCP connection or a failed handshake.
pub fn haproxy<'a>(line: &'a [u8], row: &mut Row<'a>) -> Option<bool> {
    let (head, request) = line.split_at(memchr(b'"', line).unwrap_or(line.len()));
    let mut head = words(head);
    let (client, time) = (head.next()?, head.next()?.strip_prefix(b"[")?);
    // ingress-nginx begins so for a TCP or UDP service, with a space in the time.
    let is_stream = !time.ends_with(b"]");
    let (frontend, second) = (head.next()?, head.next()?);
    if frontend.ends_with(b":") || is_stream {
        return (!is_stream || matches!(second, b"TCP" | b"UDP")).then_some(false);
    }
    let timers = head.next()?.rsplit(|byte| *byte == b'/');
    if timers.clone().count() == 3 && request.is_empty() && head.nth(3).is_some() {
        return Some(false);
    }
    // `option logasap` puts a plus before what is not final, and -1 stands for none.
    let number = |text: &'a [u8]| if text == b"-1" { b"0" } else { text.strip_prefix(b"+").unwrap_or(text) };
    row.set(ADDRESS, &client[..memchr::memrchr(b':', client)?]);
    row.set(TIME, [&time[..time.len() - 1], b" +0000"].concat());
    row.set(DURATION, number(timers.clone().next()?));
    row.set(STATUS, number(head.next()?));
    row.set(BYTES_OUT, number(head.next()?));
    let (request, rest) = split(request.get(1..)?, b'"')?;
    row.set_request(request, |target| unescaped_by(b'#', target, |after| Some((hex(after)?, 2))));
    (!rest.contains(&b'"')).then_some(true)
}
