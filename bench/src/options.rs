//! The benchmark's options. They are environment variables, which is how `make` passes its own.

use anyhow::{Context, Result, ensure};
use std::{env, path::PathBuf};

pub struct Options {
    /// Sections to run; none means the default set.
    pub only: Vec<String>,
    /// Variants for the `cpu`, `calls` and `profile` sections; none means each one's default.
    pub variants: Vec<String>,
    pub rounds: u64,
    /// Requests to each variant in a round.
    pub burst: u64,
    /// Seconds of steady load, in the `fleet` and `profile` sections.
    pub duration: u64,
    /// Live keys in the `keys` section.
    pub keys: u64,
    pub envoy: PathBuf,
    pub module: PathBuf,
    /// A second build of the module, to compare with the first.
    pub other: Option<PathBuf>,
    /// The VMs of each build in that comparison.
    pub copies: u64,
}

impl Options {
    pub fn from_env() -> Result<Self> {
        Ok(Self {
            only: list("ONLY"),
            variants: list("VARIANTS"),
            rounds: number("ROUNDS", 250, 5_000)?,
            burst: number("BURST", 128, 10_000)?,
            duration: number("DURATION", 30, 600)?,
            keys: number("KEYS", 1_000_000, 10_000_000)?,
            envoy: text("ENVOY_BIN").context("ENVOY_BIN is not set; run `make bench`")?.into(),
            module: file(text("MODULE").unwrap_or("dist/tidegate.wasm".into()))?,
            other: text("OTHER").map(file).transpose()?,
            copies: number("COPIES", 16, 256)?,
        })
    }
}

fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn list(name: &str) -> Vec<String> {
    text(name).map_or(Vec::new(), |value| value.split(',').map(|item| item.trim().into()).collect())
}

fn number(name: &str, default: u64, most: u64) -> Result<u64> {
    let value = text(name).map_or(Some(default), |value| value.parse().ok());
    value
        .filter(|value| (1..=most).contains(value))
        .with_context(|| format!("{name} must be a whole number from 1 to {most}"))
}

fn file(path: String) -> Result<PathBuf> {
    let path = PathBuf::from(path);
    ensure!(path.is_file(), "no module at {}", path.display());
    Ok(path)
}
