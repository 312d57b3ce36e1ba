//! Access logs as one stream of requests in order of time, in memory that does not grow with their length.

mod columns;
mod entry;
mod formats;
mod order;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, BufRead, BufReader, Read};

pub use columns::{Columns, Target};
pub use entry::Entry;
use entry::Parser;
use flate2::read::MultiGzDecoder;
use order::Sorter;
use serde::Serialize;
use tidegate::units::{Span, Time};

use crate::{input, text};

/// Envoy allows a request 8 MiB of headers at most, and a log holds a few of them.
const MAX_LINE: usize = 1 << 20;

#[derive(Serialize)]
pub struct Unreadable {
    pub file: String,
    pub line: u64,
    pub cause: String,
    pub text: String,
}

/// One log, and what has been seen of it.
pub struct Log {
    pub name: String,
    /// `None` once it has ended.
    lines: Option<BufReader<Box<dyn Read>>>,
    buffer: Vec<u8>,
    origin: (u32, u64),
    parser: Parser,
    sorter: Sorter,
    pub requests: u64,
    /// Sound lines about something that would never have reached the filter.
    pub ignored: u64,
    pub skipped: u64,
    pub first_skipped: Option<Unreadable>,
    /// Why it could not be read to its end.
    pub failure: Option<io::Error>,
}

/// Takes gzip by its first bytes, whatever the file is called.
fn plain(mut raw: Box<dyn Read>) -> io::Result<BufReader<Box<dyn Read>>> {
    let mut magic = Vec::new();
    raw.by_ref().take(2).read_to_end(&mut magic)?;
    let is_gzip = magic == [0x1f, 0x8b];
    let whole = io::Cursor::new(magic).chain(raw);
    let bytes: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) };
    Ok(BufReader::with_capacity(64 << 10, Box::new(input::decoded(bytes))))
}

impl Log {
    fn next(&mut self, columns: &Columns) -> Option<Entry> {
        loop {
            if let Some(entry) = self.sorter.pop(self.lines.is_none()) {
                return Some(entry);
            }
            self.lines.as_ref()?;
            match self.read_line(columns) {
                Ok(true) => {}
                ended => (self.lines, self.failure) = (None, ended.err()),
            }
        }
    }

    /// Says whether there was one.
    fn read_line(&mut self, columns: &Columns) -> io::Result<bool> {
        let Some(lines) = &mut self.lines else { return Ok(false) };
        self.buffer.clear();
        let ready = lines.fill_buf()?;
        if let Some(end) = memchr::memchr(b'\n', ready) {
            // Several times faster than the general way below.
            self.buffer.extend_from_slice(&ready[..=end]);
            lines.consume(end + 1);
        } else if lines.take(MAX_LINE as u64).read_until(b'\n', &mut self.buffer)? == 0 {
            return Ok(false);
        }
        self.origin.1 += 1;
        // Files that were joined have a byte-order mark at each seam.
        let line = self.buffer.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&self.buffer).trim_ascii();
        let parsed = if self.buffer.len() == MAX_LINE && !self.buffer.ends_with(b"\n") {
            lines.skip_until(b'\n')?;
            Err("longer than 1 MiB".into())
        } else if memchr::memchr(b'\r', line).is_some() {
            Err("has a carriage return inside it; lines must end in LF or CRLF".into())
        } else if line.is_empty() {
            return Ok(true);
        } else {
            self.parser.parse(line, columns, self.origin)
        };
        match parsed {
            Ok(Some(entry)) => {
                self.requests += 1;
                self.sorter.push(entry);
            }
            Ok(None) => self.ignored += 1,
            Err(cause) => {
                self.skipped += 1;
                self.first_skipped.get_or_insert_with(|| Unreadable {
                    file: self.name.clone(),
                    line: self.origin.1,
                    cause: text::printable(&cause),
                    text: text::printable(&String::from_utf8_lossy(&line[..line.len().min(200)])),
                });
            }
        }
        Ok(true)
    }

    /// Whether the lines within the disorder allowed have ever been too large to hold.
    pub fn overflowed(&self) -> bool {
        self.sorter.overflowed
    }

    /// What the policy reads and this log has no field for, each with the number of requests that lacked it.
    pub fn lacks<'a>(&'a self, columns: &'a Columns) -> impl Iterator<Item = (&'a str, u64)> {
        let lacking = columns.needs.iter().map(|need| match need.columns.as_slice() {
            [columns::ADDRESS] => (need.name.as_str(), self.parser.without_address),
            any if any.iter().any(|column| self.parser.carried[*column]) => (need.name.as_str(), 0),
            _ => (need.name.as_str(), self.requests),
        });
        lacking.filter(|(_, requests)| *requests > 0)
    }
}

/// Several logs, merged: rotated ones in any order, or those of several proxies.
pub struct Logs<'a> {
    columns: &'a Columns,
    pub all: Vec<Log>,
    /// Each log's next request.
    heads: Vec<Option<Entry>>,
    order: BinaryHeap<Reverse<(Time, usize)>>,
}

impl<'a> Logs<'a> {
    /// A line is put in its place if it comes up to `disorder` late. The logs have equal shares of `most_bytes` for that.
    pub fn new(
        inputs: Vec<(String, Box<dyn Read>)>,
        columns: &'a Columns,
        disorder: Span,
        trusted_hops: usize,
        most_bytes: usize,
    ) -> Self {
        let share = most_bytes / inputs.len().max(1);
        let mut logs = Self { columns, all: Vec::new(), heads: Vec::new(), order: BinaryHeap::new() };
        for (index, (name, raw)) in inputs.into_iter().enumerate() {
            let (lines, failure) = plain(raw).map_or_else(|error| (None, Some(error)), |lines| (Some(lines), None));
            logs.all.push(Log {
                name,
                lines,
                buffer: Vec::new(),
                origin: (index as u32, 0),
                parser: Parser::new(columns, trusted_hops),
                sorter: Sorter::new(disorder, share),
                requests: 0,
                ignored: 0,
                skipped: 0,
                first_skipped: None,
                failure,
            });
            logs.heads.push(None);
            logs.advance(index);
        }
        logs
    }

    fn advance(&mut self, index: usize) -> Option<Entry> {
        let next = self.all[index].next(self.columns);
        self.order.extend(next.as_ref().map(|entry| Reverse((entry.time, index))));
        std::mem::replace(&mut self.heads[index], next)
    }
}

impl Iterator for Logs<'_> {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        let Reverse((_, index)) = self.order.pop()?;
        self.advance(index)
    }
}
