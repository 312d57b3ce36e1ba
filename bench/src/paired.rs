//! The paired method: short bursts to each variant in shuffled order, compared round by round.
//!
//! A shared machine's speed drifts from second to second, so only ratios within a round are kept.

use crate::client::{Client, Pace, Reply};
use crate::envoy::Envoy;
use crate::options::Options;
use crate::variant::Variant;
use anyhow::Result;
use std::{collections::HashMap, fmt, io::IsTerminal};

pub const CONNECTIONS: usize = 16;
/// Requests before the first round, in which keys, connections and caches are made.
pub const WARM_UP: u64 = 1_200;
/// A prime, so that callers come in a scattered order and all get their turn.
const STRIDE: u64 = 15_485_863;

/// One variant under load.
pub struct Lane<'a> {
    variant: &'a Variant,
    envoy: &'a Envoy,
    client: Client,
    sent: u64,
}

/// What one burst measured. Times are in microseconds.
pub struct Burst {
    pub cpu_per_request: f64,
    pub per_second: f64,
    pub p50: f64,
    pub p99: f64,
}

impl<'a> Lane<'a> {
    pub fn open(envoy: &'a Envoy, variant: &'a Variant, connections: usize) -> Result<Self> {
        Ok(Self { variant, envoy, client: envoy.client(variant, connections)?, sent: 0 })
    }

    pub fn burst(&mut self, count: u64) -> Result<Burst> {
        let (variant, first) = (self.variant, self.sent);
        self.sent += count;
        let request = |index| (variant.request)((first + index) * STRIDE % variant.callers);
        let mut latencies = Vec::new();
        let check = |reply: &Reply| {
            latencies.push(reply.latency.as_secs_f64() * 1e6);
            variant.check(reply)
        };
        let before = self.envoy.process.cpu_time()?;
        let elapsed = self.client.run(count, Pace::Flat, request, check)?;
        let cpu = self.envoy.process.cpu_time()?.saturating_sub(before);
        Ok(Burst {
            cpu_per_request: cpu.as_secs_f64() * 1e6 / count as f64,
            per_second: count as f64 / elapsed.as_secs_f64(),
            p50: quantile(&mut latencies, 0.5),
            p99: quantile(&mut latencies, 0.99),
        })
    }
}

/// Has each variant prove that it works, and readies it for load.
pub fn prepare(envoy: &Envoy, variants: &[Variant]) -> Result<()> {
    let mut variants = variants.iter();
    variants.try_for_each(|variant| variant.prepare(&mut envoy.client(variant, 1)?))
}

/// Each variant's bursts, in the order of their rounds.
pub struct Rounds(HashMap<String, Vec<Burst>>);

impl Rounds {
    pub fn run(envoy: &Envoy, variants: &[Variant], options: &Options) -> Result<Self> {
        Self::run_with(envoy, variants, options.rounds, CONNECTIONS, options.burst)
    }

    pub fn run_with(envoy: &Envoy, variants: &[Variant], rounds: u64, connections: usize, burst: u64) -> Result<Self> {
        let lanes = variants.iter().map(|v| Lane::open(envoy, v, connections));
        let mut lanes = lanes.collect::<Result<Vec<_>>>()?;
        let mut bursts = HashMap::<_, Vec<_>>::new();
        let mut random = fastrand::Rng::with_seed(1);
        for lane in &mut lanes {
            lane.burst(WARM_UP)?;
        }
        for round in 1..=rounds {
            progress(&format!("round {round} of {rounds}"));
            random.shuffle(&mut lanes);
            for lane in &mut lanes {
                let name = lane.variant.name.clone();
                bursts.entry(name).or_default().push(lane.burst(burst)?);
            }
        }
        progress("");
        Ok(Self(bursts))
    }

    pub fn median(&self, name: &str, measure: fn(&Burst) -> f64) -> f64 {
        let mut values: Vec<_> = self.0[name].iter().map(measure).collect();
        quantile(&mut values, 0.5)
    }

    pub fn ratio(&self, name: &str, baseline: &str, measure: fn(&Burst) -> f64) -> Ratio {
        let pairs = self.0[name].iter().zip(&self.0[baseline]);
        Ratio::of(pairs.map(|(a, b)| measure(a) / measure(b)).collect())
    }

    pub fn cpu_ratio(&self, name: &str, baseline: &str) -> Ratio {
        self.ratio(name, baseline, |burst| burst.cpu_per_request)
    }
}

/// The median of the rounds' ratios, with its 95% confidence interval.
pub struct Ratio {
    pub median: f64,
    low: f64,
    high: f64,
}

impl Ratio {
    pub fn of(mut ratios: Vec<f64>) -> Self {
        // The share of n values that lie under the true median is 1/2 ± 1.96 × 0.5 / √n.
        let spread = 0.98 / (ratios.len() as f64).sqrt();
        Self {
            median: quantile(&mut ratios, 0.5),
            low: quantile(&mut ratios, 0.5 - spread),
            high: quantile(&mut ratios, 0.5 + spread),
        }
    }

    /// For a few ratios that are medians already: their mean, and two standard errors on each side.
    pub fn mean_of(ratios: &[f64]) -> Self {
        let count = ratios.len() as f64;
        let mean = ratios.iter().sum::<f64>() / count;
        let variance = ratios.iter().map(|ratio| (ratio - mean).powi(2)).sum::<f64>() / (count - 1.0);
        let spread = 2.0 * (variance / count).sqrt();
        Self { median: mean, low: mean - spread, high: mean + spread }
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let digits = out.precision().unwrap_or(2);
        write!(out, "{:.3}× ({:.digits$}–{:.digits$})", self.median, self.low, self.high)
    }
}

/// The smallest value with at least `share` of the values at or under it. There must be a value.
pub fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    let rank = (share * values.len() as f64).ceil() as usize;
    values[rank.clamp(1, values.len()) - 1]
}

/// Rewrites one line of a terminal.
pub fn progress(text: &str) {
    if std::io::stderr().is_terminal() {
        eprint!("\r\x1b[K{text}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_go_by_nearest_rank() {
        let mut values: Vec<_> = (1..=200).rev().map(f64::from).collect();
        let found = [0.0, 0.5, 0.99, 1.0].map(|share| quantile(&mut values, share));
        assert_eq!(found, [1.0, 100.0, 198.0, 200.0]);
    }

    #[test]
    fn drift_that_both_variants_share_cancels() {
        let burst = |cpu_per_request| Burst { cpu_per_request, per_second: 0.0, p50: 0.0, p99: 0.0 };
        let rounds = Rounds(HashMap::from([
            ("base".into(), [100.0, 200.0, 50.0].map(burst).into()),
            ("ours".into(), [125.0, 250.0, 400.0].map(burst).into()),
        ]));
        assert_eq!(rounds.cpu_ratio("ours", "base").median, 1.25);
    }
}
