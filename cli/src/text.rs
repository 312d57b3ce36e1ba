//! Numbers, times and tables as people read them.

use tidegate::policy::{Kind, Limit, Pace};
use tidegate::units::{Amount, Span};

/// `1,234,567`
pub fn count(number: u64) -> String {
    match (number / 1_000, number % 1_000) {
        (0, rest) => rest.to_string(),
        (thousands, rest) => format!("{},{rest:03}", count(thousands)),
    }
}

/// `1 rule`, `2 rules`
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn bytes(number: u64) -> String {
    let (unit, name) = [(1e9, "GB"), (1e6, "MB")].into_iter().find(|it| number as f64 >= it.0).unwrap_or((1e3, "kB"));
    format!("{:.1} {name}", number as f64 / unit)
}

/// As a policy would write it, to the millisecond.
pub fn duration(span: Span) -> String {
    let (mut rest, mut text) = (span.0.div_ceil(1_000), String::new());
    for (millis, unit) in [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m")] {
        if rest >= millis {
            text += &format!("{}{unit}", rest / millis);
            rest %= millis;
        }
    }
    match (text.is_empty(), rest) {
        (true, 1..1_000) => format!("{rest}ms"),
        (false, 0) => text,
        _ => format!("{text}{}s", Span::millis(rest).decimal_seconds()),
    }
}

/// A limit's kind and numbers, in a few words.
pub fn numbers(kind: &Kind) -> String {
    match kind {
        Kind::Bucket(bucket) => {
            let pace = match bucket.pace {
                Pace::Continuous => "",
                Pace::Stepped => " in steps",
                Pace::Aligned => " by the clock",
            };
            format!("bucket of {}, +{} per {}{pace}", bucket.capacity, bucket.refill, duration(bucket.every))
        }
        Kind::Usage(usage) => format!("usage of {} per {}", usage.limit, duration(usage.window)),
        Kind::Upstream(upstream) => format!("upstream gate, waits up to {}", duration(upstream.max_wait)),
        Kind::Concurrency(slots) => format!("{} in flight", slots.max),
    }
}

/// The same for a limit, or for one of its overrides, with the methods that it defers.
pub fn limit_numbers(limit: &Limit, variant: Option<usize>) -> String {
    let deferral = limit.defer.as_ref().map(|defer| format!(", defers {}", defer.methods.join(" and ")));
    numbers(limit.numbers(variant)) + &deferral.unwrap_or_default()
}

/// Text from a file, with nothing in it that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.replace('\t', " ").replace(char::is_control, "\u{fffd}")
}

/// Lines up `rows`, two spaces in. `layout` has `<` or `>` for each column.
pub fn table(layout: &str, rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let columns: Vec<(char, usize)> = layout.chars().enumerate().map(|(column, side)| (side, width(column))).collect();
    let cell = |(text, &(side, width)): (&String, &(char, usize))| match side {
        '<' => format!("  {text:<width$}"),
        _ => format!("  {text:>width$}"),
    };
    rows.iter().map(|row| row.iter().zip(&columns).map(cell).collect::<String>().trim_end().to_owned() + "\n").collect()
}

/// Reads `NAME=VALUE` from the command line.
pub fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

/// An amount as JSON: `3`, not `3.0`.
pub fn json_number(amount: Amount) -> serde_json::Value {
    amount.to_string().parse().expect("an amount is written as a decimal number")
}
