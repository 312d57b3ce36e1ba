//! A summary as sentences and tables, for the terminal and the page alike.

use tidegate::units::Span;

use super::summary::{Capacity, KeySummary, LimitSummary, Summary};
use super::waits::Percentiles;
use crate::text::{self, count, counted};

/// `layout` has `<` or `>` for each column. The first row is the heading.
#[derive(serde::Serialize)]
pub struct Table {
    pub layout: &'static str,
    pub rows: Vec<Vec<String>>,
}

fn table(layout: &'static str, heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Table {
    let heading = heading.iter().map(|name| (*name).into()).collect();
    Table { layout, rows: std::iter::once(heading).chain(rows).collect() }
}

impl Summary {
    pub(super) fn headline(&self) -> String {
        let period = self.from.as_ref().zip(self.to.as_ref()).map(|(from, to)| format!(", from {from} to {to}"));
        counted(self.totals.requests, "request") + &period.unwrap_or_default()
    }

    pub(super) fn outcomes(&self) -> Table {
        let totals = &self.totals;
        let usual = [("admitted", totals.admitted), ("delayed", totals.delayed), ("refused", totals.refused)];
        let others = [
            ("deferred, with 202", totals.deferred),
            ("denied", totals.denied),
            ("bad request", totals.bad_request),
            ("answered by Tidegate", totals.answered),
            ("passed with a warning", totals.warned),
            ("passed, shadow delayed", totals.shadow_delayed),
            ("passed, shadow refused", totals.shadow_refused),
            ("passed, shadow denied", totals.shadow_denied),
        ];
        let row = |(name, number): (&str, u64)| {
            vec![name.into(), count(number), format!("{:.2}%", number as f64 * 100.0 / totals.requests.max(1) as f64)]
        };
        let rows = usual.into_iter().chain(others.into_iter().filter(|(_, number)| *number > 0)).map(row);
        table("<>>", &["Outcome", "Requests", "Share"], rows)
    }

    /// The limits that some request met.
    pub(super) fn used_limits(&self) -> impl Iterator<Item = &LimitSummary> {
        self.limits.iter().filter(|limit| limit.admitted + limit.delayed + limit.refused + limit.missing_key > 0)
    }

    pub(super) fn notes(&self) -> Vec<String> {
        let unused = (self.limits.len() - self.used_limits().count()) as u64;
        let notes = [
            (self.totals.delayed, format!("The longest delay was {}.", text::duration(self.longest_delay))),
            (self.skipped, format!("Skipped as unreadable: {}.", counted(self.skipped, "line"))),
            (
                self.ignored,
                format!("Ignored, as no request that would reach the filter: {}.", counted(self.ignored, "line")),
            ),
            (self.late, format!("Judged late, being far out of order: {}.", counted(self.late, "request"))),
            (unused, format!("No request counted under {}.", counted(unused, "limit"))),
        ];
        notes.into_iter().filter(|(number, _)| *number > 0).map(|(_, note)| note).collect()
    }

    pub(super) fn text(&self) -> String {
        let lay_out = |table: Table| text::table(table.layout, &table.rows);
        let verdict = if self.clean { "" } else { "\nNOT CLEAN: these counts rest on logs that have problems." };
        let mut out = format!("{}{verdict}\n\n{}", self.headline(), lay_out(self.outcomes()));
        out.extend(self.notes().iter().map(|note| format!("  {note}\n")));
        for limit in self.used_limits() {
            out += &format!("\n{}: {}\n", limit.name, limit.subtitle());
            out.extend(limit.sentences().iter().map(|sentence| format!("  {sentence}\n")));
            out.extend(limit.keys().map(|keys| format!("\n{}", lay_out(keys))));
        }
        out
    }
}

impl LimitSummary {
    pub(super) fn subtitle(&self) -> String {
        self.numbers.clone() + if self.shadow { ", in shadow mode" } else { "" }
    }

    pub(super) fn sentences(&self) -> Vec<String> {
        let (admitted, delayed, refused) = (count(self.admitted), count(self.delayed), count(self.refused));
        let keys = format!("{}{}", if self.keys_approximate { "over " } else { "" }, counted(self.keys_limited, "key"));
        let mut sentences = vec![format!("{admitted} admitted, {delayed} delayed, {refused} refused; {keys} limited.")];
        if let Some(Percentiles { p50, p99, max }) = self.wait_seconds {
            let [p50, p99, max] = [p50, p99, max].map(wait);
            sentences.push(format!("Half of those that got a slot waited {p50} at most, 99% {p99}, and all {max}."));
        }
        if self.missing_key > 0 {
            sentences.push(format!("{} lacked a part of the key.", counted(self.missing_key, "request")));
        }
        if self.overflowed > 0 {
            sentences.push(format!("{} found the table full; raise max_keys.", counted(self.overflowed, "request")));
        }
        sentences.extend(self.capacity.iter().map(Capacity::sentence));
        sentences
    }

    pub(super) fn keys(&self) -> Option<Table> {
        let row = |it: &KeySummary| {
            let waits = it.wait_seconds.iter().flat_map(|waits| [waits.mean, waits.max].map(wait));
            let places = [it.first.clone(), it.last.clone(), format!("{}:{}", it.file, it.line)];
            [it.key.clone(), count(it.refused), count(it.delayed)].into_iter().chain(waits).chain(places).collect()
        };
        let (layout, waits): (_, &[_]) =
            if self.wait_seconds.is_some() { ("<>>>><<<", &["Mean wait", "Longest"]) } else { ("<>><<<", &[]) };
        let heading = [&["Key hit hardest", "Refused", "Delayed"], waits, &["First", "Last", "First line"]].concat();
        (!self.top_keys.is_empty()).then(|| table(layout, &heading, self.top_keys.iter().map(row)))
    }
}

fn wait(seconds: f64) -> String {
    text::duration(Span((seconds * 1e6).round() as u64))
}

impl Capacity {
    fn sentence(&self) -> String {
        format!(
            "{} +{} per {}, a capacity of {} leaves 99% of {}{} untouched, and {} leaves 99.9%.",
            self.r#override.map_or("At".into(), |index| format!("Under overrides[{index}], at")),
            self.refill,
            self.every,
            count(self.p99),
            if self.sampled { "about " } else { "" },
            counted(self.keys, "key"),
            count(self.p999),
        )
    }
}
