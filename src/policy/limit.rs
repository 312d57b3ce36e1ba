//! A checked limit: its key, its cost and its overrides.

use super::defer::Defer;
use super::error::{Checked, FieldPath};
use super::kind::{self, Bucket, Kind, Upstream, Usage};
use super::matching::{self, Alternative};
use super::name::{NAME_RULE, is_name};
use super::source::{Source, header_name};
use super::spec::{self, Either, Mode, OnMissingKey, Scope};
use crate::units::{Amount, Secret};

#[derive(Clone, Debug)]
pub struct Limit {
    pub name: String,
    /// Printable ASCII with no quote, backslash, comma or semicolon: safe in any header.
    pub label: String,
    /// Each part is the first of its sources that is present.
    pub key: Vec<Vec<Source>>,
    pub shadow: bool,
    /// Whether it holds across the fleet.
    pub fleet: bool,
    pub headers: bool,
    pub on_missing_key: OnMissingKey,
    pub fold_case: bool,
    pub ipv6_prefix: u8,
    pub max_keys: u64,
    pub show_key: bool,
    pub cost: Cost,
    pub defer: Option<Defer>,
    pub kind: Kind,
    pub overrides: Vec<Override>,
    /// A slot does not say which override wrote it, so it is freed only by these numbers.
    pub strictest: Kind,
}

#[derive(Clone, Debug)]
pub struct Override {
    pub when: Vec<Alternative>,
    /// `None` is unlimited.
    pub kind: Option<Kind>,
}

#[derive(Clone, Debug, Default)]
pub struct Cost {
    pub estimate: Amount,
    pub header: Option<String>,
    pub property: Option<String>,
    pub per_second: Option<Amount>,
    pub per_mib: Option<Amount>,
    /// Empty: every status costs.
    pub statuses: Vec<u16>,
}

/// What a limit takes from its policy's top-level fields.
pub(super) struct Settings {
    pub shadow: bool,
    pub has_fleet: bool,
    pub ipv6_prefix: u8,
    pub case_sensitive_paths: bool,
    pub waiting_per_key: u64,
}

impl Cost {
    /// Whether the cost is only known when the response has ended.
    pub fn runs_to_the_end(&self) -> bool {
        self.property.is_some() || self.per_second.is_some() || self.per_mib.is_some()
    }

    pub fn is_measured(&self) -> bool {
        self.header.is_some() || !self.statuses.is_empty() || self.runs_to_the_end()
    }

    fn check(spec: Option<&Either<spec::Number, spec::Cost>>, at: &FieldPath) -> Checked<Self> {
        let spec = match spec {
            None => return Ok(Self { estimate: Amount::ONE, ..Self::default() }),
            Some(Either::Short(estimate)) => return Ok(Self { estimate: estimate.0, ..Self::default() }),
            Some(Either::Long(spec)) => spec,
        };
        let header = spec.header.as_ref().map(|name| header_name(&name.0)).transpose();
        at.require("statuses", spec.statuses.as_ref().is_none_or(|list| !list.is_empty()), "is empty")?;
        Ok(Self {
            estimate: spec.estimate.map_or(Amount::ONE, |number| number.0),
            header: header.map_err(|cause| at.field("header").error(&cause))?,
            property: spec.property.as_ref().map(|path| path.0.clone()),
            per_second: spec.per_second.map(|number| number.0),
            per_mib: spec.per_mib.map(|number| number.0),
            statuses: kind::statuses(at, spec.statuses.as_ref())?,
        })
    }
}

impl Limit {
    /// The numbers under an override, or the limit's own.
    #[inline(always)]
    pub fn numbers(&self, variant: Option<usize>) -> &Kind {
        variant.and_then(|index| self.overrides.get(index)?.kind.as_ref()).unwrap_or(&self.kind)
    }

    /// The limit's own numbers, then each override's.
    pub fn variants(&self) -> impl Iterator<Item = &Kind> {
        std::iter::once(&self.kind).chain(self.overrides.iter().filter_map(|entry| entry.kind.as_ref()))
    }

    /// Names the limit's state. Two policies share it exactly when these inputs agree.
    pub fn table_id(&self, namespace: &str) -> u64 {
        let mut digest = Secret::PUBLIC.digest();
        digest.part(0, namespace.as_bytes()).part(1, self.name.as_bytes()).part(2, self.kind.name().as_bytes());
        digest.part(3, &self.max_keys.to_le_bytes());
        if let Kind::Usage(usage) = &self.kind {
            digest.part(4, &usage.window.0.to_le_bytes());
        }
        if self.fleet {
            digest.part(7, b"fleet");
        }
        for part in &self.key {
            digest.part(5, &[u8::from(self.fold_case)]);
            for source in part {
                digest.part(6, source.to_string().as_bytes());
            }
        }
        digest.finish().0
    }

    /// The captures that a rule's templates must provide. A part with another source can do without.
    pub(super) fn needed_captures(&self) -> impl Iterator<Item = &str> {
        self.key.iter().filter_map(|part| match part.as_slice() {
            [Source::Capture(name)] => Some(name.as_str()),
            _ => None,
        })
    }

    pub(super) fn check(name: &str, spec: &spec::Limit, policy: &Settings) -> Checked<Self> {
        let at = FieldPath::default().field("limits").field(name);
        if !is_name(name) {
            return Err(at.error(NAME_RULE));
        }
        let label = spec.label.as_ref().map_or(name, |label| &label.0);
        let plain = |c: char| (' '..='~').contains(&c) && !"\"\\,;".contains(c);
        let fits = (1..=128).contains(&label.len()) && label.chars().all(plain) && label.trim() == label;
        at.require("label", fits, "must be 1 to 128 printable ASCII characters, without \" \\ , or ;")?;

        let parts = spec.key.as_deref().unwrap_or_default();
        at.at_most("key", parts.len(), 16)?;
        let part = |(index, text): (usize, &spec::Text)| {
            Source::parse_choice(&text.0).map_err(|cause| at.field("key").index(index).error(&cause))
        };
        let max_keys = spec.max_keys.map_or(100_000, |count| count.0);
        at.require("max_keys", (1..=100_000_000).contains(&max_keys), "must be from 1 to 100000000")?;

        let kind = check_kind(spec, None, &at, policy)?;
        let has_cost = matches!(kind, Kind::Bucket(_) | Kind::Usage(_));
        at.require("cost", has_cost || spec.cost.is_none(), "applies only to `bucket` and `usage`")?;
        let can_share = policy.has_fleet && !matches!(kind, Kind::Concurrency { .. });
        at.require(
            "scope",
            can_share || spec.scope != Some(Scope::Fleet),
            "needs the policy's `fleet`, and a limit other than `concurrency`",
        )?;
        let overrides = check_overrides(spec, &kind, &at, policy)?;
        let fleet = can_share && spec.scope != Some(Scope::Local);
        Ok(Self {
            name: name.to_owned(),
            label: label.to_owned(),
            key: parts.iter().enumerate().map(part).collect::<Checked<_>>()?,
            shadow: spec.mode.map_or(policy.shadow, |mode| mode == Mode::Shadow),
            fleet,
            defer: Defer::check(spec, &at, fleet)?,
            headers: spec.headers.unwrap_or(true),
            on_missing_key: spec.on_missing_key.unwrap_or(OnMissingKey::Shared),
            fold_case: spec.fold_case.unwrap_or(false),
            ipv6_prefix: ipv6_prefix(&at, spec.ipv6_prefix, policy.ipv6_prefix)?,
            max_keys,
            show_key: spec.show_key.unwrap_or(false),
            cost: Cost::check(spec.cost.as_ref(), &at.field("cost"))?,
            strictest: overrides.iter().filter_map(|entry| entry.kind.as_ref()).fold(kind.clone(), Kind::strictest),
            kind,
            overrides,
        })
    }
}

/// `limits` are sorted by name.
pub(super) fn named<'a>(limits: &'a [Limit], name: &str) -> Option<(usize, &'a Limit)> {
    let index = limits.binary_search_by(|limit| limit.name.as_str().cmp(name)).ok()?;
    Some((index, limits.get(index)?))
}

pub(super) fn ipv6_prefix(at: &FieldPath, spec: Option<spec::Count>, default: u8) -> Checked<u8> {
    let bits = spec.map_or(Some(default), |bits| u8::try_from(bits.0).ok()).filter(|bits| (1..=128).contains(bits));
    bits.ok_or_else(|| at.field("ipv6_prefix").error("must be from 1 to 128"))
}

fn check_overrides(spec: &spec::Limit, kind: &Kind, at: &FieldPath, policy: &Settings) -> Checked<Vec<Override>> {
    let entries = spec.overrides.as_deref().unwrap_or_default();
    at.at_most("overrides", entries.len(), 1_000)?;
    let check = |(index, entry): (usize, &spec::Override)| {
        let at = at.field("overrides").index(index);
        let when = matching::check(&entry.r#match, &at, policy.case_sensitive_paths)?;
        if entry.unlimited != Some(true) {
            return Ok(Override { when, kind: Some(check_kind(spec, Some((entry, kind)), &at, policy)?) });
        }
        let alone =
            entry.bucket.is_none() && entry.usage.is_none() && entry.upstream.is_none() && entry.concurrency.is_none();
        at.require("unlimited", alone, "cannot be combined with numbers")?;
        Ok(Override { when, kind: None })
    };
    entries.iter().enumerate().map(check).collect()
}

/// The numbers of the limit itself, or of an override of the limit's checked numbers.
fn check_kind(
    base: &spec::Limit,
    entry: Option<(&spec::Override, &Kind)>,
    at: &FieldPath,
    policy: &Settings,
) -> Checked<Kind> {
    let own = match entry {
        Some((own, _)) => (&own.bucket, &own.usage, &own.upstream, &own.concurrency),
        None => (&base.bucket, &base.usage, &base.upstream, &base.concurrency),
    };
    let overridden = entry.map(|(_, kind)| kind);
    match (own, &base.bucket, &base.usage, &base.upstream, &base.concurrency) {
        ((Some(own), None, None, None), Some(base), ..) => {
            Bucket::check(own, base, &at.field("bucket")).map(Kind::Bucket)
        }
        ((None, Some(own), None, None), _, Some(base), ..) => {
            Usage::check(own, base, &at.field("usage"), overridden).map(Kind::Usage)
        }
        ((None, None, Some(own), None), .., Some(base), _) => {
            Upstream::check(own, base, &at.field("upstream"), policy.waiting_per_key, overridden).map(Kind::Upstream)
        }
        ((None, None, None, Some(own)), .., Some(_)) => {
            at.field("concurrency").require("max", own.max.0 > 0, "must be more than 0")?;
            Ok(Kind::Concurrency { max: own.max.0 })
        }
        _ if entry.is_some() => Err(at.error("needs `unlimited: true`, or numbers of the limit's own kind")),
        _ => Err(at.error("needs exactly one of `bucket`, `usage`, `upstream` and `concurrency`")),
    }
}
