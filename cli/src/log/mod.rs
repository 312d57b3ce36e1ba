//! Access logs as one stream of requests in order of time, in bounded memory.

mod chatter;
mod columns;
mod entry;
mod formats;
mod json;
mod order;
mod parts;
mod prefix;
mod reader;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, BufRead, BufReader, Read};

pub use columns::{Columns, Target};
pub use entry::Entry;
use entry::Parser;
use flate2::read::MultiGzDecoder;
use order::Sorter;
use parts::MAX_LINE;
use reader::{Line, Reader};
use serde::Serialize;
use tidegate::units::{Span, Time};

use crate::{input, text};

#[derive(Serialize)]
pub struct Unreadable {
    pub file: String,
    pub line: u64,
    pub cause: String,
    pub text: String,
}

/// How late a line may come, and still be put in its place.
#[derive(Clone, Copy)]
pub struct Disorder {
    pub usual: Span,
    /// In a log that names pods. kubectl, stern and Compose give one pod's past, and then the next one's.
    pub among_pods: Span,
}

/// One log, and what has been seen of it.
pub struct Log {
    pub name: String,
    /// `None` once it has ended.
    lines: Option<BufReader<Box<dyn Read>>>,
    buffer: Vec<u8>,
    lines_read: u64,
    reader: Reader,
    disorder: Disorder,
    sorter: Sorter,
    pub requests: u64,
    /// Sound lines about something that would never have reached the filter, and the proxy's own messages.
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
                ended => {
                    (self.lines, self.failure) = (None, ended.err());
                    while let Some((line, text)) = self.reader.finish(columns) {
                        self.buffer = text;
                        self.count(line);
                    }
                }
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
        self.lines_read += 1;
        let line = if self.buffer.len() == MAX_LINE && !self.buffer.ends_with(b"\n") {
            lines.skip_until(b'\n')?;
            self.reader.origin.1 = self.lines_read;
            Line::Unreadable(reader::TOO_LONG.into())
        } else {
            let ([text @ .., b'\r', b'\n'] | [text @ .., b'\n'] | text) = self.buffer.as_slice();
            self.reader.read(prefix::without_mark(text), self.lines_read, columns)
        };
        self.count(line);
        Ok(true)
    }

    /// Its text is in the buffer.
    #[inline]
    fn count(&mut self, line: Line) {
        match line {
            Line::Request(entry) => {
                self.requests += 1;
                if self.reader.has_pods {
                    self.sorter.disorder = self.disorder.among_pods;
                }
                self.sorter.push(entry);
            }
            Line::Ignored => self.ignored += 1,
            Line::Unreadable(cause) => {
                self.skipped += 1;
                let text = self.buffer.trim_ascii();
                self.first_skipped.get_or_insert_with(|| Unreadable {
                    file: self.name.clone(),
                    line: self.reader.origin.1,
                    cause: text::printable(&cause),
                    text: text::printable(&String::from_utf8_lossy(&text[..text.len().min(200)])),
                });
            }
            Line::Nothing => {}
        }
    }

    /// Whether the lines within the disorder allowed have ever been too large to hold.
    pub fn overflowed(&self) -> bool {
        self.sorter.overflowed
    }

    /// What the policy reads and this log has no field for, each with the number of requests that lacked it.
    pub fn lacks<'a>(&'a self, columns: &'a Columns) -> impl Iterator<Item = (&'a str, u64)> {
        let lacking = columns.needs.iter().map(|need| match need.columns.as_slice() {
            [columns::ADDRESS] => (need.name.as_str(), self.reader.parser.without_address),
            any if any.iter().any(|column| self.reader.parser.carried[*column]) => (need.name.as_str(), 0),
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
    /// The logs have equal shares of `most_bytes` for putting their lines in order.
    pub fn new(
        inputs: Vec<(String, Box<dyn Read>)>,
        columns: &'a Columns,
        disorder: Disorder,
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
                lines_read: 0,
                reader: Reader::new(Parser::new(columns, trusted_hops), index as u32),
                disorder,
                sorter: Sorter::new(disorder.usual, share),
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
