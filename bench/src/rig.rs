//! What every section shares: the two cores, the nginx upstream, and the starting and ending of
//! programs. Configs and logs stay in `target/bench-run` until the next run.

use crate::options::Options;
use anyhow::{Context, Result, bail, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The size of the body that `/large` sends.
pub const LARGE_BODY: u64 = 100_000_000;
/// The cost that the upstream reports for every request, in `x-request-cost`.
pub const UPSTREAM_COST: u64 = 3;
/// While this file is in the run's folder, `/hooks?wait=SECONDS&n=NUMBER` is throttled.
pub const THROTTLE_FILE: &str = "throttle";
/// Has a line for each request to `/hooks`: the time in seconds, the status, the API key and the number.
pub const HOOKS_LOG: &str = "hooks.log";

pub struct Rig {
    pub options: Options,
    pub dir: PathBuf,
    pub cores: Cores,
    pub upstream_port: u16,
    _upstream: Process,
}

pub struct Cores {
    /// For the program being measured.
    pub measured: CpuSet,
    /// For the load, the upstream and Redis.
    pub load: CpuSet,
    pub all: CpuSet,
}

impl Rig {
    pub fn start(options: Options) -> Result<Self> {
        let dir = std::path::absolute("target/bench-run")?;
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        fs::create_dir_all(&dir)?;
        let cores = Cores::divide()?;
        let upstream_port = free_port()?;
        Ok(Self { _upstream: start_nginx(&dir, upstream_port, &cores.load)?, options, dir, cores, upstream_port })
    }

    /// One line that names the hardware and the Envoy, to publish with the figures.
    pub fn describe(&self) -> Result<String> {
        let version = Command::new(&self.options.envoy).arg("--version").output();
        let version = String::from_utf8(version.context("cannot run ENVOY_BIN")?.stdout)?;
        let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
        Ok(format!(
            "Envoy {} on {} cores of {}; {} rounds of {} requests.",
            version.rsplit('/').nth(3).unwrap_or("of unknown version"),
            self.cores.all.count(),
            field(&cpuinfo, "model name").unwrap_or(std::env::consts::ARCH),
            self.options.rounds,
            self.options.burst,
        ))
    }
}

impl Cores {
    fn divide() -> Result<Self> {
        let all = sched_getaffinity(None)?;
        ensure!(all.count() >= 2, "the benchmark needs two cores");
        let (mut load, mut measured) = (CpuSet::new(), CpuSet::new());
        let allowed = (0..CpuSet::MAX_CPU).filter(|&core| all.is_set(core));
        for (set, core) in [&mut load, &mut measured].into_iter().zip(allowed) {
            set.set(core);
        }
        sched_setaffinity(None, &load)?;
        Ok(Self { measured, load, all })
    }
}

/// A program that we started. Dropping it ends it.
pub struct Process {
    pub child: Child,
    pub log: PathBuf,
}

impl Process {
    /// Starts `command` on `cores`, with all its output in `log`.
    pub fn spawn(command: &mut Command, cores: &CpuSet, log: PathBuf) -> Result<Self> {
        let output = File::create(&log)?;
        command.stdin(Stdio::null());
        command.stdout(output.try_clone()?).stderr(output);
        // A child inherits the affinity of the thread that starts it.
        let own = sched_getaffinity(None)?;
        sched_setaffinity(None, cores)?;
        let child = command.spawn();
        sched_setaffinity(None, &own)?;
        let child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        Ok(Self { child, log })
    }

    /// Polls `ready` until it gives a value. Fails, with the end of the log, if the program stops.
    pub fn wait_for<T>(&mut self, mut ready: impl FnMut() -> Option<T>) -> Result<T> {
        let deadline = Instant::now() + Duration::from_secs(300);
        while self.child.try_wait()?.is_none() && Instant::now() < deadline {
            if let Some(value) = ready() {
                return Ok(value);
            }
            sleep(Duration::from_millis(20));
        }
        let log = fs::read_to_string(&self.log)?;
        let lines: Vec<_> = log.lines().map(|line| format!("{line:.400}")).collect();
        let end = lines[lines.len().saturating_sub(8)..].join("\n");
        bail!("did not start; {} ends:\n{end}", self.log.display())
    }

    /// CPU time used so far by all threads.
    pub fn cpu_time(&self) -> Result<Duration> {
        self.thread_time("")
    }

    /// The same for the threads whose names start with `prefix`.
    pub fn thread_time(&self, prefix: &str) -> Result<Duration> {
        // The kernel brings a thread's total up to date when it leaves the core.
        sleep(Duration::from_millis(2));
        let mut total = Duration::ZERO;
        for task in fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            let task = task?.path();
            if prefix.is_empty() || fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with(prefix)) {
                // A thread may have ended since the listing.
                total += task_time(&task).unwrap_or_default();
            }
        }
        Ok(total)
    }

    /// A memory figure of `/proc/PID/status`, in bytes.
    pub fn memory(&self, name: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let value = field(&status, name).with_context(|| format!("no {name} in /proc"))?;
        Ok(value.trim_end_matches(" kB").parse::<f64>()? * 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if it has already ended.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The CPU time of the thread that has this folder under /proc.
pub fn task_time(task: &Path) -> Option<Duration> {
    let stat = fs::read_to_string(task.join("schedstat")).ok()?;
    stat.split(' ').next()?.parse().ok().map(Duration::from_nanos)
}

/// The value of a `name: value` line, as in /proc, Envoy's stats and Redis's INFO.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

pub fn free_port() -> Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    Ok(listener.local_addr()?.port())
}

/// A blocking loopback connection that cannot hang the run.
pub fn connect(port: u16) -> Result<TcpStream> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    stream.set_write_timeout(Some(Duration::from_secs(60)))?;
    Ok(stream)
}

/// Sends `text`, and returns all that comes back until the server closes.
pub fn ask(port: u16, text: &str) -> Result<String> {
    let mut stream = connect(port)?;
    stream.write_all(text.as_bytes())?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    Ok(answer)
}

fn start_nginx(dir: &Path, port: u16, cores: &CpuSet) -> Result<Process> {
    File::create(dir.join("large-file"))?.set_len(LARGE_BODY)?;
    // nginx reads a whole upload only in order to proxy it, so /large proxies to the file.
    let config = format!(
        r#"daemon off; master_process off; pid nginx.pid;
events {{ worker_connections 2048; }}
http {{
  access_log off; keepalive_requests 1000000000; keepalive_timeout 1h;
  client_body_temp_path tmp; proxy_temp_path tmp;
  fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  log_format hooks '$msec $status $http_x_api_key $arg_n';
  server {{
    listen 127.0.0.1:{port};
    location / {{ add_header x-request-cost {UPSTREAM_COST}; return 200 "ok\n"; }}
    location = /hooks {{
      root .; access_log {HOOKS_LOG} hooks;
      if (-f $document_root/{THROTTLE_FILE}) {{ add_header retry-after $arg_wait always; return 429; }}
      return 200 "ok\n";
    }}
    location = /upload {{
      client_max_body_size 0; client_body_buffer_size 2m;
      proxy_method GET; proxy_pass_request_body off; proxy_set_header content-length "";
      proxy_pass http://127.0.0.1:{port}/;
    }}
    location = /large-file {{ root .; }}
    location = /large {{
      client_max_body_size 0; add_header x-received $request_length;
      proxy_method GET; proxy_pass_request_body off; proxy_set_header content-length "";
      proxy_buffering off; proxy_pass http://127.0.0.1:{port}/large-file;
    }}
  }}
}}
"#
    );
    fs::write(dir.join("nginx.conf"), config)?;
    let mut command = Command::new("nginx");
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]);
    let mut nginx = Process::spawn(command.arg(dir), cores, dir.join("nginx.log"))?;
    // It writes this file once it listens.
    nginx.wait_for(|| dir.join("nginx.pid").exists().then_some(()))?;
    Ok(nginx)
}
