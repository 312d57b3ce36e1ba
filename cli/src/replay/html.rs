//! A summary as one page, with plots over time. It has no script and loads nothing.

use minijinja::value::Serde;
use minijinja::{AutoEscape, Error, HtmlEscape, Value, context};
use tidegate::units::Span;

use super::summary::{LimitSummary, Summary, second};
use super::tally::Timeline;
use crate::{template, text};

const KINDS: [&str; 3] = ["admitted", "delayed", "refused"];
/// The plot's area inside its picture, whose width is 1000.
const LEFT: f64 = 70.0;
const WIDTH: f64 = 920.0;
const TOP: f64 = 10.0;

/// A slash is harmless, and keys and file names have many.
fn escaped(value: &Value) -> String {
    value.to_string().split('/').map(|part| HtmlEscape(part).to_string()).collect::<Vec<_>>().join("/")
}

/// The least even number of one significant digit that `number` fits under, so that half of it is round too.
fn ceiling(number: u64) -> u64 {
    let unit = 10_u64.pow(number.max(1).ilog10());
    number.max(1).next_multiple_of(unit).next_multiple_of(2)
}

/// Where to draw stacked bars of the kinds from `first_kind` on, refusals at the bottom.
fn plot(timeline: &Timeline, first_kind: usize, height: f64) -> Value {
    let top = ceiling(timeline.bars.iter().map(|bar| bar[first_kind..].iter().sum()).max().unwrap_or(0));
    let (places, floor) = (timeline.bars.len().max(30), TOP + height);
    let step = WIDTH / places as f64;
    let level = |half: u64| context! { y => floor - height * half as f64 / 2.0, label => text::count(top / 2 * half) };
    let bar = |(index, counts): (usize, &[u64; 3])| {
        let mut y = floor;
        let part = |kind: usize| {
            // A single refusal must show.
            let height = (height * counts[kind] as f64 / top as f64).max(1.0);
            y -= height;
            context! { kind => KINDS[kind], y, height }
        };
        let time = second(timeline.start + Span(timeline.width.0 * index as u64));
        context! {
            x => LEFT + step * index as f64,
            time => time.replace('T', " ").replace('Z', ""),
            is_labelled => index % places.div_ceil(5) == 0,
            counts => (first_kind..3).map(|kind| format!("{} {}", text::count(counts[kind]), KINDS[kind])).collect::<Value>(),
            parts => (first_kind..3).rev().filter(|kind| counts[*kind] > 0).map(part).collect::<Value>(),
        }
    };
    context! {
        caption => format!("Requests per {}, in UTC", text::duration(timeline.width)),
        kinds => KINDS[first_kind..].to_vec(),
        left => LEFT,
        width => WIDTH,
        floor,
        bar_width => step * 0.85,
        levels => [0, 1, 2].map(level),
        bars => timeline.bars.iter().enumerate().map(bar).collect::<Value>(),
    }
}

pub(super) fn page(summary: &Summary, policy_name: &str) -> Result<String, Error> {
    let limit = |limit: &LimitSummary| {
        context! {
            name => &limit.name,
            subtitle => limit.subtitle(),
            sentences => limit.sentences(),
            plot => (limit.delayed + limit.refused > 0).then(|| plot(&limit.timeline, 1, 100.0)),
            keys => Serde(limit.keys()),
        }
    };
    let values = context! {
        policy_name,
        style => include_str!("page.css"),
        headline => summary.headline(),
        problems => summary.problems.clone(),
        outcomes => Serde(summary.outcomes()),
        notes => summary.notes(),
        overall => plot(&summary.timeline, 0, 200.0),
        limits => summary.used_limits().map(limit).collect::<Value>(),
    };
    template::environment(AutoEscape::Html, escaped)?.render_str(include_str!("page.html.j2"), values)
}
