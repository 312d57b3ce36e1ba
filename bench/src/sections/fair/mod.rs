//! Fair queueing on four workers: what light tenants get beside a heavy one, against HAProxy's `maxconn` queue on
//! the same load, and what the queue costs.

mod tenants;

use crate::client::{Client, Pace, Reply};
use crate::config::Setup;
use crate::envoy::Envoy;
use crate::paired::{Rounds, quantile};
use crate::request;
use crate::rig::{self, Process, Rig};
use crate::table;
use crate::variant::{Job, Variant};
use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, slice};
use tenants::{Backend, Spell, Tenant, WORK};

const WORKERS: usize = 4;
const SLOTS: usize = 16;
const HEAVY_WAITERS: usize = 500;
const LIGHT_TENANTS: usize = 10;
/// For each of the two weighted tenants.
const WEIGHTED_CONNECTIONS: usize = 32;
const MANY_SHARES: usize = 10_000;
const FEW_SHARES: usize = 10;
/// In one measurement.
const HAND_OVERS: u64 = 5_000;

pub fn run(rig: &Rig) -> Result<()> {
    // Envoy inherits it.
    let most = getrlimit(Resource::Nofile).maximum;
    ensure!(most.is_none_or(|most| most > 11_000), "this section needs 11,000 open files; raise `ulimit -Hn`");
    setrlimit(Resource::Nofile, Rlimit { current: most.or(Some(11_000)), maximum: most })?;
    sharing(rig)?;
    cost(rig)
}

fn setup() -> Setup {
    Setup { workers: Some(WORKERS as u32), ..Setup::default() }
}

fn variant(rig: &Rig, name: &str, concurrency: Value) -> Variant {
    let limits = json!({"bench": {"concurrency": concurrency}});
    let policy = json!({"namespace": name, "dialects": ["envoy"], "max_waiting": 20_000, "limits": limits});
    Variant::tidegate(rig, name, policy, Job::Lease)
}

fn shared(max: usize) -> Value {
    json!({"max": max, "max_wait": "20s", "share": ["header:x-api-key"]})
}

/// What one proxy made of the two loads.
struct Outcome {
    refused: usize,
    served: usize,
    /// The light tenants', in service times, at p50 and p99.
    waits: [f64; 2],
    percent_in_use: f64,
    ratio: f64,
}

impl Outcome {
    /// `weighted` has the connections of the tenants with weights 3 and 1.
    fn measure(backend: &Backend, port: u16, weighted: [Vec<TcpStream>; 2]) -> Result<Self> {
        let spell = |tenants: &[Tenant], seconds| {
            let spell: Spell = backend.spell(tenants, Duration::from_secs(seconds))?;
            ensure!(spell.most_in_flight() <= SLOTS, "{} requests were in flight", spell.most_in_flight());
            Ok(spell)
        };
        let [gold, plain] = weighted;
        let tenant = |name: &str, weight, connections| Tenant { name: name.into(), weight, connections };
        let weighted = spell(&[tenant("gold", 3, gold), tenant("plain", 1, plain)], 2)?;

        let mut tenants = vec![tenant("heavy", 1, connect(port, HEAVY_WAITERS + SLOTS)?)];
        for number in 0..LIGHT_TENANTS {
            tenants.push(tenant(&format!("light-{number}"), 1, connect(port, 1)?));
        }
        let mixed = spell(&tenants, 6)?;
        let mut waits: Vec<_> = mixed.of("light").map(|it| (it.began - it.sent) / WORK.as_secs_f64()).collect();
        ensure!(!waits.is_empty(), "no light tenant was served");
        Ok(Self {
            refused: mixed.refused.iter().filter(|tenant| tenant.starts_with("light")).count(),
            served: waits.len(),
            waits: [0.5, 0.99].map(|share| quantile(&mut waits, share)),
            percent_in_use: mixed.mean_in_flight() * 100.0 / SLOTS as f64,
            ratio: weighted.of("gold").count() as f64 / weighted.of("plain").count() as f64,
        })
    }
}

fn connect(port: u16, count: usize) -> Result<Vec<TcpStream>> {
    (0..count).map(|_| rig::connect(port)).collect()
}

/// Connections to the first two workers, and to the other two.
fn connect_apart(envoy: &Envoy, port: u16) -> Result<[Vec<TcpStream>; 2]> {
    let accepted = |worker| envoy.stat(&format!("listener.127.0.0.1_0.worker_{worker}.downstream_cx_total"));
    let (mut halves, start) = ([Vec::new(), Vec::new()], Instant::now());
    for _ in 0..2 * WEIGHTED_CONNECTIONS {
        let stream = rig::connect(port)?;
        let half = loop {
            let counts = [accepted(0)? + accepted(1)?, accepted(2)? + accepted(3)?];
            if let Some(half) = (0..2).find(|half| counts[*half] > halves[*half].len() as u64) {
                break half;
            }
            ensure!(start.elapsed().as_secs() < 20, "no worker took a connection");
        };
        halves[half].push(stream);
    }
    ensure!(halves[0].len() == halves[1].len(), "the connections were not balanced");
    Ok(halves)
}

fn start_haproxy(rig: &Rig, backend: &Backend) -> Result<(Process, u16)> {
    let (port, file) = (rig::free_port()?, rig.dir.join("haproxy.cfg"));
    let config = format!(
        "global
  nbthread {WORKERS}
  maxconn 2000
listen bench
  mode http
  timeout connect 5s
  timeout client 60s
  timeout server 60s
  timeout queue 20s
  bind 127.0.0.1:{port}
  server backend 127.0.0.1:{} maxconn {SLOTS}
",
        backend.port
    );
    fs::write(&file, config)?;
    let mut command = Command::new("haproxy");
    let haproxy = Process::spawn(command.args(["-db", "-f"]).arg(file), &rig.cores.all, rig.dir.join("haproxy.log"));
    let mut haproxy = haproxy.context("the baseline needs `haproxy` on PATH")?;
    haproxy.wait_for(|| rig::connect(port).ok())?;
    Ok((haproxy, port))
}

fn sharing(rig: &Rig) -> Result<()> {
    let backend = Backend::start()?;
    let (haproxy, port) = start_haproxy(rig, &backend)?;
    let weighted = [connect(port, WEIGHTED_CONNECTIONS)?, connect(port, WEIGHTED_CONNECTIONS)?];
    let theirs = Outcome::measure(&backend, port, weighted).context("HAProxy")?;
    drop(haproxy);

    let mut slots = shared(SLOTS);
    slots["weight"] = json!({"from": "header:x-weight", "default": 1, "max": 100});
    let variant = variant(rig, "fair", slots);
    let envoy = Envoy::start_before(backend.port, rig, "fair", slice::from_ref(&variant), setup())?;
    let port = envoy.port(&variant)?;
    let ours = Outcome::measure(&backend, port, connect_apart(&envoy, port)?)?;

    let title = "16 slots and 50 ms of work, for one tenant with 500 waiting and ten with one request at a time";
    table::start(title, &["Measure", "Tidegate", "HAProxy's `maxconn`", "Target"]);
    let row = |name: &str, cell: fn(&Outcome) -> String, target: String| {
        table::row(&[name, &cell(&ours), &cell(&theirs), &target]);
    };
    row("Light tenants refused", |it| it.refused.to_string(), table::target("none", ours.refused == 0));
    row("Their requests served in 6 s", |it| table::count(it.served as u64), String::new());
    row("Their wait at p50, in service times", |it| format!("{:.2}×", it.waits[0]), String::new());
    row("Their wait at p99", |it| format!("{:.2}×", it.waits[1]), table::at_most(ours.waits[1], 1.2, "×"));
    let is_used = table::target("at least 95%", ours.percent_in_use >= 95.0);
    row("Slots in use", |it| format!("{:.1}%", it.percent_in_use), is_used);
    let is_near = table::target("within 5% of 3 to 1", (ours.ratio / 3.0 - 1.0).abs() <= 0.05);
    row("Two heavy tenants with weights 3 and 1, on different workers", |it| format!("{:.2} to 1", it.ratio), is_near);
    table::end();
    Ok(())
}

fn cost(rig: &Rig) -> Result<()> {
    let free = [
        variant(rig, "no-queue", json!({"max": 1_000})),
        variant(rig, "queue", json!({"max": 1_000, "max_wait": "20s"})),
        variant(rig, "shares", shared(1_000)),
    ];
    let busy = [variant(rig, "few", shared(SLOTS)), variant(rig, "many", shared(SLOTS))];
    let envoy = Envoy::start(rig, "fair-cost", &[&free[..], &busy].concat(), setup())?;
    let rounds = Rounds::run(&envoy, &free, &rig.options)?;

    table::start("CPU for a queue", &["Measure", "µs", "Against, µs", "Ratio", "Target"]);
    for (name, text) in [("queue", "A request that finds a free slot, against no queue"), ("shares", "With `share`")] {
        let [own, baseline] = [name, "no-queue"].map(|it| format!("{:.1}", rounds.median(it, |b| b.cpu_per_request)));
        let ratio = rounds.cpu_ratio(name, "no-queue");
        table::row(&[text, &own, &baseline, &ratio.to_string(), &table::at_most(ratio.median, 1.02, "×")]);
    }

    let mut few = Queue::open(&envoy, &busy[0], 10 * FEW_SHARES, FEW_SHARES as u64)?;
    let mut many = Queue::open(&envoy, &busy[1], MANY_SHARES, u64::MAX)?;
    let mut pairs = (0..3).map(|_| Ok([many.hand_over()?, few.hand_over()?])).collect::<Result<Vec<_>>>()?;
    pairs.sort_by(|a, b| (a[0].0 / a[1].0).total_cmp(&(b[0].0 / b[1].0)));
    let [(many, many_rate), (few, few_rate)] = pairs[1];
    table::row(&[
        "A request that is handed a slot, with 10,000 shares waiting against 10",
        &format!("{many:.1}"),
        &format!("{few:.1}"),
        &format!("{:.3}×", many / few),
        &table::at_most(many / few, 1.5, "×"),
    ]);
    table::end();
    println!("Hand-overs a second: {} and {}.\n", table::count(many_rate as u64), table::count(few_rate as u64));
    Ok(())
}

/// A limit with more requests open than it has slots, before an upstream that answers at once.
struct Queue<'a> {
    envoy: &'a Envoy,
    variant: &'a Variant,
    client: Client,
    waiters: u64,
    /// Requests go to this many shares in turn.
    shares: u64,
}

impl<'a> Queue<'a> {
    fn open(envoy: &'a Envoy, variant: &'a Variant, waiters: usize, shares: u64) -> Result<Self> {
        Ok(Self { envoy, variant, client: envoy.client(variant, waiters + SLOTS)?, waiters: waiters as u64, shares })
    }

    /// Microseconds of CPU for each request, and requests a second, while each reply is followed by a new request.
    fn hand_over(&mut self) -> Result<(f64, f64)> {
        let Self { envoy, variant, waiters, shares, .. } = *self;
        let stat = |name| envoy.stat(&format!("wasmcustom.tidegate.{}.{name}", variant.name));
        let (mut answered, mut marks, mut waiting) = (0, Vec::new(), 0);
        let (first, last) = (500 + waiters / 10, 500 + waiters / 10 + HAND_OVERS);
        let on_reply = |reply: &Reply| {
            answered += 1;
            if answered == first || answered == last {
                marks.push((envoy.process.thread_time("wrk:")?, Instant::now()));
            } else if answered == first + HAND_OVERS / 2 {
                waiting = stat("waiting")?;
            }
            variant.check(reply)
        };
        let (count, before) = (last + waiters + SLOTS as u64, stat("limit.bench.delayed")?);
        self.client.run(count, Pace::Flat, |index| request::api(index % shares), on_reply)?;
        let delayed = stat("limit.bench.delayed")? - before;
        ensure!(delayed * 10 >= count * 8, "{}: only {delayed} of {count} requests waited", variant.name);
        ensure!(waiters < 1_000 || waiting * 10 >= waiters * 9, "only {waiting} were waiting");
        let (cpu, time) = (marks[1].0 - marks[0].0, marks[1].1 - marks[0].1);
        Ok((cpu.as_secs_f64() * 1e6 / HAND_OVERS as f64, HAND_OVERS as f64 / time.as_secs_f64()))
    }
}
