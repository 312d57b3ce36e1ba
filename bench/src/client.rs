//! The load generator: HTTP/1.1 keep-alive connections to one loopback port, on one thread, with
//! one request in flight on each at most. Every reply goes to the caller to be checked.

use crate::rig;
use anyhow::{Context, Result, bail, ensure};
use mio::{Events, Interest, Poll, Token, net::TcpStream};
use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

/// With no reply for this long, a run fails.
const STALL: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub enum Pace {
    /// Send as soon as a connection is free.
    Flat,
    /// Send on a fixed schedule, to the millisecond. It slips if every connection is busy.
    PerSecond(f64),
}

pub struct Reply<'a> {
    /// Which request of the run this answers, from 0.
    pub index: u64,
    pub status: u16,
    pub latency: Duration,
    headers: &'a [httparse::Header<'a>],
}

impl Reply<'_> {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.headers.iter();
        let header = headers.find(|header| header.name.eq_ignore_ascii_case(name))?;
        str::from_utf8(header.value).ok()
    }

    pub fn number(&self, name: &str) -> Result<u64> {
        let number = self.header(name).and_then(|value| value.parse().ok());
        number.with_context(|| format!("a {} reply has no number in {name}", self.status))
    }
}

pub struct Client {
    poll: Poll,
    connections: Vec<Connection>,
}

struct Connection {
    stream: TcpStream,
    inbox: Vec<u8>,
    /// The request in flight, and when it was sent.
    pending: Option<(u64, Instant)>,
}

impl Client {
    pub fn connect(port: u16, count: usize) -> Result<Self> {
        let poll = Poll::new()?;
        let mut connections = Vec::new();
        for token in (0..count).map(Token) {
            let stream = rig::connect(port)?;
            stream.set_nonblocking(true)?;
            let mut stream = TcpStream::from_std(stream);
            let registry = poll.registry();
            registry.register(&mut stream, token, Interest::READABLE)?;
            connections.push(Connection { stream, inbox: Vec::new(), pending: None });
        }
        Ok(Self { poll, connections })
    }

    /// Sends `count` requests, and returns the time until the last reply.
    pub fn run(
        &mut self,
        count: u64,
        pace: Pace,
        mut request: impl FnMut(u64) -> String,
        mut on_reply: impl FnMut(&Reply) -> Result<()>,
    ) -> Result<Duration> {
        let mut idle: VecDeque<_> = (0..self.connections.len()).collect();
        let mut events = Events::with_capacity(idle.len());
        let mut scratch = [0; 8192];
        let (mut sent, mut answered) = (0, 0);
        let start = Instant::now();
        let mut progress = start;
        while answered < count {
            let mut timeout = STALL;
            while let Some(&free) = idle.front().filter(|_| sent < count) {
                if let Pace::PerSecond(rate) = pace {
                    let due = Duration::from_secs_f64(sent as f64 / rate);
                    if let Some(wait) = due.checked_sub(start.elapsed()) {
                        timeout = wait;
                        break;
                    }
                }
                self.connections[free].send(sent, &request(sent))?;
                idle.pop_front();
                sent += 1;
            }
            match self.poll.poll(&mut events, Some(timeout)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            for Token(ready) in events.iter().map(|event| event.token()) {
                if self.connections[ready].receive(&mut scratch, &mut on_reply)? {
                    idle.push_back(ready);
                    answered += 1;
                    progress = Instant::now();
                }
            }
            ensure!(progress.elapsed() < STALL, "no reply for {STALL:?}");
        }
        Ok(start.elapsed())
    }
}

impl Connection {
    fn send(&mut self, index: u64, request: &str) -> Result<()> {
        let (start, mut unsent) = (Instant::now(), request.as_bytes());
        self.pending = Some((index, start));
        // Only a large upload can fill an idle socket's buffer.
        while !unsent.is_empty() {
            match self.stream.write(unsent) {
                Ok(size) => unsent = &unsent[size..],
                Err(error) if error.kind() == ErrorKind::WouldBlock && start.elapsed() < STALL => thread::yield_now(),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Reads what has arrived, and says whether that finished a reply.
    fn receive(&mut self, scratch: &mut [u8], on_reply: &mut impl FnMut(&Reply) -> Result<()>) -> Result<bool> {
        loop {
            match self.stream.read(scratch) {
                Ok(0) => bail!("Envoy closed a connection"),
                Ok(size) => self.inbox.extend_from_slice(&scratch[..size]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error.into()),
            }
            let (index, sent) = self.pending.context("a reply came with no request")?;
            let mut headers = [httparse::EMPTY_HEADER; 32];
            let mut response = httparse::Response::new(&mut headers);
            let httparse::Status::Complete(head) = response.parse(&self.inbox)? else {
                continue;
            };
            let reply =
                Reply { index, status: response.code.unwrap_or(0), latency: sent.elapsed(), headers: response.headers };
            if self.inbox.len() >= head + reply.number("content-length")? as usize {
                on_reply(&reply)?;
                self.inbox.clear();
                self.pending = None;
                return Ok(true);
            }
        }
    }
}
