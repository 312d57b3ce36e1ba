//! How a replay reads its logs, and what it shows of them.

use crate::text;

#[derive(Default, clap::Args)]
pub struct Settings {
    /// The JSON field that holds a source, such as header:x-api-key=api_key or time=began; may be repeated
    #[arg(long = "field", value_name = "SOURCE=FIELD", value_parser = text::assignment)]
    pub fields: Vec<(String, String)>,
    /// Take the client from X-Forwarded-For, past this many load balancers
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub trusted_hops: u8,
    /// How far out of order a line may be [default: 1m more than the policy's longest wait; any among pods]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub disorder: Option<std::time::Duration>,
    /// How many of the keys hit hardest to list for each limit
    #[arg(long, value_name = "N", default_value_t = 10)]
    pub top: usize,
    /// Show keys that look like credentials too, not their fingerprints
    #[arg(long)]
    pub show_keys: bool,
    #[arg(skip)]
    pub bounds: Bounds,
}

/// The most bytes for each thing that a replay keeps, whatever the logs hold and however many limits there are.
#[derive(Clone, Copy)]
pub struct Bounds {
    /// The lines that are being put in order, of all logs together.
    pub unordered: usize,
    /// The requests that wait, and those that the upstream has.
    pub open: usize,
    /// The keys that were limited.
    pub hits: usize,
    /// The keys that are followed for capacities.
    pub peaks: usize,
    /// The requests that count toward capacities only once a waiter ahead of them has left.
    pub behind: usize,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { unordered: 256 << 20, open: 256 << 20, hits: 64 << 20, peaks: 128 << 20, behind: 64 << 20 }
    }
}
