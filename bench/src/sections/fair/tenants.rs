//! A backend that takes its time and notes whom it served, and tenants who each keep some requests open.
//!
//! Both have a thread for each connection. They are in one process, so one clock times a request's wait.

use crate::rig;
use anyhow::{Context, Result, bail, ensure};
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

pub const WORK: Duration = Duration::from_millis(50);
/// Before the measured time, so that the queue is as long as it will get.
const WARM_UP: Duration = Duration::from_millis(1_700);

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Seconds since the first call.
fn now() -> f64 {
    EPOCH.elapsed().as_secs_f64()
}

pub struct Tenant {
    pub name: String,
    pub weight: u32,
    /// Each sends its next request as soon as it has a reply.
    pub connections: Vec<TcpStream>,
}

/// One request, as the backend saw it. Times are in seconds.
pub struct Served {
    pub tenant: String,
    pub sent: f64,
    pub began: f64,
    pub ended: f64,
}

pub struct Spell {
    pub served: Vec<Served>,
    /// The tenant of each request that got any status but 200.
    pub refused: Vec<String>,
    from: f64,
    to: f64,
}

pub struct Backend {
    pub port: u16,
    served: Arc<Mutex<Vec<Served>>>,
}

impl Backend {
    /// It serves until the benchmark ends.
    pub fn start() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let backend = Self { port: listener.local_addr()?.port(), served: Arc::default() };
        let served = backend.served.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let served = served.clone();
                thread::spawn(move || serve(&stream, &served));
            }
        });
        Ok(backend)
    }

    /// Has the tenants send for the warm-up and then for `length`, and waits for their last replies.
    pub fn spell(&self, tenants: &[Tenant], length: Duration) -> Result<Spell> {
        let from = now() + WARM_UP.as_secs_f64();
        let (to, mut refused) = (from + length.as_secs_f64(), Vec::new());
        thread::scope(|scope| {
            let each = tenants.iter().flat_map(|tenant| tenant.connections.iter().map(move |it| (tenant, it)));
            let senders: Vec<_> = each.map(|(tenant, it)| scope.spawn(move || send(tenant, it, to))).collect();
            for sender in senders {
                refused.extend(sender.join().ok().context("a tenant's thread failed")??);
            }
            anyhow::Ok(())
        })?;
        let served = std::mem::take(&mut *self.served.lock().ok().context("the backend failed")?);
        Ok(Spell { served, refused, from, to })
    }
}

impl Spell {
    /// Those that the backend began in the measured time, of the tenants whose names start with `prefix`.
    pub fn of<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a Served> {
        self.served.iter().filter(move |it| it.tenant.starts_with(prefix) && (self.from..self.to).contains(&it.began))
    }

    /// How many requests the backend worked on at once, on average in the measured time.
    pub fn mean_in_flight(&self) -> f64 {
        let busy = self.served.iter().map(|it| (it.ended.min(self.to) - it.began.max(self.from)).max(0.0));
        busy.sum::<f64>() / (self.to - self.from)
    }

    pub fn most_in_flight(&self) -> usize {
        let at = |time| self.served.iter().filter(|it| (it.began..it.ended).contains(&time)).count();
        self.served.iter().map(|it| at(it.began)).max().unwrap_or(0)
    }
}

/// A message's first line and its `content-length`, once its headers have been read.
fn read_head(input: &mut impl BufRead) -> Result<(String, usize)> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(input.read_line(&mut head)? > 0, "the proxy closed a connection");
    }
    let length = rig::field(&head.to_lowercase(), "content-length").map_or(Ok(0), str::parse)?;
    Ok((head.lines().next().unwrap_or_default().into(), length))
}

fn serve(mut stream: &TcpStream, served: &Mutex<Vec<Served>>) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut input = BufReader::new(stream);
    loop {
        let ((line, _), began) = (read_head(&mut input)?, now());
        let [_, _, tenant, sent, ..] = line.split([' ', '/']).collect::<Vec<_>>()[..] else { bail!("odd request") };
        thread::sleep(WORK);
        let request = Served { tenant: tenant.into(), sent: sent.parse()?, began, ended: now() };
        served.lock().ok().context("the backend failed")?.push(request);
        stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")?;
    }
}

/// Gives the tenant's name once for each refusal.
fn send(Tenant { name, weight, .. }: &Tenant, mut stream: &TcpStream, until: f64) -> Result<Vec<String>> {
    let (mut input, mut refused) = (BufReader::new(stream), Vec::new());
    while now() < until {
        let headers = format!("host: a\r\nx-api-key: {name}\r\nx-weight: {weight}");
        stream.write_all(format!("GET /{name}/{} HTTP/1.1\r\n{headers}\r\n\r\n", now()).as_bytes())?;
        let (line, length) = read_head(&mut input)?;
        std::io::Read::read_exact(&mut input, &mut vec![0; length])?;
        if !line.contains(" 200 ") {
            refused.push(name.clone());
        }
    }
    Ok(refused)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_work_in_the_measured_time_counts_toward_the_mean() {
        let served = [(0.0, 2.0), (1.5, 2.5), (2.5, 9.0), (7.0, 8.0)];
        let served = served.map(|(began, ended)| Served { tenant: "a".into(), sent: 0.0, began, ended });
        let spell = Spell { served: served.into(), refused: Vec::new(), from: 1.0, to: 3.0 };
        assert_eq!((spell.mean_in_flight(), spell.most_in_flight(), spell.of("a").count()), (1.25, 2, 2));
    }
}
