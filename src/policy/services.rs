//! The checked settings of what the filter serves and calls besides the requests it limits.

use super::error::{Checked, FieldPath};
use super::name::is_name;
use super::path::{NormalPath, Segment, Template};
use super::source::Source;
use super::spec::{self, OnFailure};
use crate::units::Span;

#[derive(Clone, Debug)]
pub struct Status {
    /// Matches the page and everything under it, which it captures as `rest`.
    pub paths: Template,
    pub token_sha256: [u8; 32],
}

#[derive(Clone, Debug)]
pub struct Alerts {
    pub cluster: String,
    pub after_delay: Span,
    /// The first of these that is present.
    pub contact: Vec<Source>,
    pub repeat: Span,
}

#[derive(Clone, Debug)]
pub struct Fleet {
    pub cluster: String,
    pub secret_env: String,
    pub replicas: u64,
    pub timeout: Span,
    pub on_failure: OnFailure,
    pub username: Option<String>,
    pub password_env: Option<String>,
}

/// A path that the filter answers itself.
pub(super) fn own_path(text: &str, at: &FieldPath, case_sensitive: bool) -> Checked<Template> {
    let template = Template::parse(text, case_sensitive).map_err(|cause| at.error(cause))?;
    let plain = template.0.iter().all(|segment| matches!(segment, Segment::Literal(_)));
    if template.0.is_empty() || !plain {
        return Err(at.error("must be a plain path, and not the root"));
    }
    Ok(template)
}

impl Status {
    pub(super) fn check(spec: &spec::Status, case_sensitive: bool) -> Checked<Self> {
        let at = FieldPath::default().field("status");
        let path = spec.path.as_ref().map_or("/.tidegate", |path| &path.0);
        let mut paths = own_path(path, &at.field("path"), case_sensitive)?;
        paths.0.push(Segment::Rest("rest".into()));
        let mut token_sha256 = [0; 32];
        let decoded = hex::decode_to_slice(spec.token_sha256.0.trim(), &mut token_sha256);
        at.require("token_sha256", decoded.is_ok(), "must be 64 hex digits, as from: printf %s TOKEN | sha256sum")?;
        Ok(Self { paths, token_sha256 })
    }

    /// What follows the page's own path, if `path` is at or under it.
    pub fn route<'a>(&self, path: &'a NormalPath) -> Option<&'a [u8]> {
        self.paths.matches(path).then(|| self.paths.capture("rest", path)).flatten()
    }
}

impl Alerts {
    pub(super) fn check(spec: &spec::Alerts) -> Checked<Self> {
        let at = FieldPath::default().field("alerts");
        at.require("cluster", !spec.cluster.0.is_empty(), "is empty")?;
        let contact = spec.contact.as_ref().map_or(Ok(Vec::new()), |text| Source::parse_choice(&text.0));
        let repeat = spec.repeat.map_or(Span::secs(3_600), |repeat| repeat.0);
        at.require("repeat", repeat >= Span::SECOND, "must be at least 1s")?;
        Ok(Self {
            cluster: spec.cluster.0.clone(),
            after_delay: spec.after_delay.map_or(Span::SECOND, |delay| delay.0),
            contact: contact.map_err(|cause| at.field("contact").error(&cause))?,
            repeat,
        })
    }
}

impl Fleet {
    pub(super) fn check(spec: &spec::Fleet) -> Checked<Self> {
        let at = FieldPath::default().field("fleet");
        at.require("cluster", !spec.cluster.0.is_empty(), "is empty")?;
        // The value is not echoed, in case it is the secret itself.
        let variable = "must be the name of an environment variable";
        at.require("secret_env", is_name(&spec.secret_env.0), variable)?;
        at.require("password_env", spec.password_env.as_ref().is_none_or(|name| is_name(&name.0)), variable)?;
        at.require(
            "password_env",
            spec.username.is_none() || spec.password_env.is_some(),
            "is required with `username`",
        )?;
        let on_failure = spec.on_failure.unwrap_or(OnFailure::Local);
        let known = spec.replicas.is_some() || on_failure != OnFailure::Local;
        at.require("replicas", known, "is required, so that each proxy knows its share in an outage")?;
        let replicas = spec.replicas.map_or(1, |count| count.0);
        at.require("replicas", (1..=10_000).contains(&replicas), "must be from 1 to 10000")?;
        let timeout = spec.timeout.map_or(Span::millis(50), |timeout| timeout.0);
        at.require("timeout", (Span::MILLISECOND..=Span::secs(10)).contains(&timeout), "must be from 1ms to 10s")?;
        let text = |field: &Option<spec::Text>| field.as_ref().map(|text| text.0.clone());
        let (cluster, secret_env) = (spec.cluster.0.clone(), spec.secret_env.0.clone());
        Ok(Self {
            cluster,
            secret_env,
            replicas,
            timeout,
            on_failure,
            username: text(&spec.username),
            password_env: text(&spec.password_env),
        })
    }
}
