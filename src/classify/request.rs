//! The values of a request's sources. Each is worked out only if the policy asks for it.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::net::{IpAddr, SocketAddr};

use percent_encoding::percent_decode;

use super::attribute::{self, Attribute, Attributes, Value};
use crate::policy::{NormalPath, Policy, Source, Template};
use crate::units::same;

/// Names are in lower case, and pseudo-headers are included.
pub type Headers<'a> = &'a [(&'a [u8], &'a [u8])];

/// Never holds an empty value, since empty counts as missing.
pub type Values<'a> = Vec<Cow<'a, [u8]>>;

/// The first value of a header.
#[inline(never)]
pub fn header<'a>(headers: Headers<'a>, name: &str) -> Option<&'a [u8]> {
    headers.iter().find(|(own, _)| same(own, name.as_bytes())).map(|(_, value)| *value)
}

pub struct Request<'a> {
    policy: &'a Policy,
    headers: Headers<'a>,
    attributes: &'a dyn Attributes,
    path: OnceCell<NormalPath>,
    address: OnceCell<Option<IpAddr>>,
    /// Attributes cost a host call each, and a claim is often read by several overrides.
    fetched: RefCell<Vec<(&'a Source, Values<'static>)>>,
}

impl<'a> Request<'a> {
    #[inline(always)]
    pub fn new(policy: &'a Policy, headers: Headers<'a>, attributes: &'a dyn Attributes) -> Self {
        Self {
            policy,
            headers,
            attributes,
            path: OnceCell::new(),
            address: OnceCell::new(),
            fetched: RefCell::default(),
        }
    }

    /// The same as dropping it, with no call if it holds nothing.
    #[inline(always)]
    pub fn discard(mut self) {
        if self.path.get().is_none() && self.fetched.get_mut().capacity() == 0 {
            std::mem::forget(self);
        }
    }

    pub fn header(&self, name: &str) -> Option<&'a [u8]> {
        header(self.headers, name)
    }

    fn every_header(&self, name: &'a str) -> impl DoubleEndedIterator<Item = &'a [u8]> {
        self.headers.iter().filter(move |(own, _)| same(own, name.as_bytes())).map(|(_, value)| *value)
    }

    #[inline(always)]
    pub fn path(&self) -> &NormalPath {
        self.path
            .get_or_init(|| NormalPath::new(self.header(":path").unwrap_or_default(), self.policy.case_sensitive_paths))
    }

    /// The value of `ip` or `ip:NAME`.
    #[inline(never)]
    pub fn address(&self, source: &'a Source) -> Option<IpAddr> {
        match source {
            Source::IpHeader(name) => {
                address(self.every_header(name).next_back()?.rsplit(|byte| *byte == b',').next()?)
            }
            _ => *self.address.get_or_init(|| address(&self.attributes.attribute(Attribute::SourceAddress)?.text()?)),
        }
    }

    /// A source's value, if it has just one and that can be used as it stands. Most do.
    #[inline(always)]
    pub fn plain_value(&self, source: &'a Source, template: Option<&Template>) -> Option<&[u8]> {
        let value = match source {
            Source::Header(name) => self.only_header(name),
            Source::Capture(name) => template?.capture(name, self.path()),
            Source::Method => self.header(":method").filter(|method| method.iter().all(u8::is_ascii_uppercase)),
            _ => None,
        };
        value.filter(|value| !value.is_empty())
    }

    #[inline(always)]
    fn only_header(&self, name: &str) -> Option<&'a [u8]> {
        let mut found = None;
        for (own, value) in self.headers {
            if same(own, name.as_bytes()) && found.replace(*value).is_some() {
                return None;
            }
        }
        found
    }

    /// Every value of a source. `template` is the one that matched, if any did.
    #[inline(never)]
    pub fn values(&self, source: &'a Source, template: Option<&Template>) -> Values<'_> {
        let mut values = Values::new();
        let mut add = |value| add(&mut values, value);
        match source {
            Source::Header(name) => self.every_header(name).for_each(|value| add(value.into())),
            Source::Method => add(self.header(":method").unwrap_or_default().to_ascii_uppercase().into()),
            Source::Host => add(host(self.header(":authority").unwrap_or_default()).into()),
            Source::Path => add(self.path().as_bytes().into()),
            Source::Capture(name) => {
                add(template.and_then(|it| it.capture(name, self.path())).unwrap_or_default().into())
            }
            Source::Query(name) => return self.query(name),
            Source::Cookie(name) => return self.cookies(name),
            Source::Ip | Source::IpHeader(_) => {
                add(self.address(source).map(|ip| ip.to_string().into_bytes()).unwrap_or_default().into());
            }
            Source::Jwt(_) | Source::Peer | Source::Route | Source::Property(_) => return self.attribute(source),
        }
        values
    }

    pub fn query(&self, name: &str) -> Values<'_> {
        let target = self.header(":path").unwrap_or_default();
        let query = split_once(split_once(target, b'#').0, b'?').1;
        let decode = |text: &'a [u8]| -> Cow<'a, [u8]> {
            if !text.contains(&b'+') {
                return percent_decode(text).into();
            }
            let spaced: Vec<u8> = text.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect();
            percent_decode(&spaced).collect::<Vec<u8>>().into()
        };
        let mut values = Values::new();
        for (own, value) in query.split(|byte| *byte == b'&').map(|pair| split_once(pair, b'=')) {
            if *decode(own) == *name.as_bytes() {
                add(&mut values, decode(value));
            }
        }
        values
    }

    fn cookies(&self, name: &str) -> Values<'_> {
        let mut values = Values::new();
        for pair in self.every_header("cookie").flat_map(|line| line.split(|byte| *byte == b';')) {
            let (own, value) = split_once(pair, b'=');
            if own.trim_ascii() == name.as_bytes() {
                let value = value.trim_ascii();
                let unquoted = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\""));
                add(&mut values, percent_decode(unquoted.unwrap_or(value)).into());
            }
        }
        values
    }

    fn attribute(&self, source: &'a Source) -> Values<'_> {
        let Ok(mut fetched) = self.fetched.try_borrow_mut() else { return Values::new() };
        if let Some((_, values)) = fetched.iter().find(|(own, _)| *own == source) {
            return values.clone();
        }
        let present = |value: &Value| !matches!(value, Value::Text(text) if text.is_empty());
        let get = |which: Attribute<'_>| self.attributes.attribute(which).filter(present);
        let raw = match source {
            Source::Jwt(name) => {
                let ([a, b, c], key) = (attribute::CLAIMS, self.policy.jwt_metadata_key.as_str());
                let nested = || name.contains('.').then(|| attribute::under(self.attributes, &[a, b, c, key], name))?;
                get(Attribute::Path(&[a, b, c, key, name])).or_else(nested)
            }
            Source::Peer => [Attribute::PeerUri, Attribute::PeerDns, Attribute::PeerSubject].into_iter().find_map(get),
            Source::Property(name) => attribute::property(self.attributes, name),
            _ => get(Attribute::RouteName),
        };
        let mut values = Values::new();
        raw.into_iter().flat_map(Value::texts).for_each(|text| add(&mut values, text.into()));
        let copy = values.clone();
        fetched.push((source, values));
        copy
    }
}

fn add<'a>(values: &mut Values<'a>, value: Cow<'a, [u8]>) {
    if !value.is_empty() {
        values.push(value);
    }
}

/// The bytes before and after the first `separator`. Without one, all come before.
fn split_once(bytes: &[u8], separator: u8) -> (&[u8], &[u8]) {
    let mut halves = bytes.splitn(2, |byte| *byte == separator);
    (halves.next().unwrap_or_default(), halves.next().unwrap_or_default())
}

/// An address, which may have a port or brackets.
fn address(text: &[u8]) -> Option<IpAddr> {
    ipv4(text).or_else(|| any_address(text))
}

/// `1.2.3.4` or `1.2.3.4:5`, in a fraction of the standard parser's time.
fn ipv4(text: &[u8]) -> Option<IpAddr> {
    let (mut rest, mut octets) = (text, [0; 4]);
    for (index, octet) in octets.iter_mut().enumerate() {
        if index > 0 {
            let [b'.', after @ ..] = rest else { return None };
            rest = after;
        }
        let [first @ b'0'..=b'9', after @ ..] = rest else { return None };
        (*octet, rest) = (first - b'0', after);
        // A leading zero is followed by no digit.
        while let ([digit @ b'0'..=b'9', after @ ..], 1..) = (rest, *octet) {
            (*octet, rest) = (octet.checked_mul(10)?.checked_add(digit - b'0')?, after);
        }
    }
    let is_port = |digits: &[u8]| {
        (1..=5).contains(&digits.len())
            && digits.iter().all(u8::is_ascii_digit)
            && (digits.len() < 5 || digits <= b"65535".as_slice())
    };
    matches!(rest.split_first(), None | Some((b':', _)) if rest.get(1..).is_none_or(is_port)).then_some(octets.into())
}

#[inline(never)]
fn any_address(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text.trim_ascii()).ok()?;
    let bare = |_| text.trim_start_matches('[').trim_end_matches(']').parse();
    Some(text.parse::<SocketAddr>().map(|socket| socket.ip()).or_else(bare).ok()?.to_canonical())
}

/// An authority in lower case, without its port or final dot.
fn host(authority: &[u8]) -> Vec<u8> {
    let name = match authority.iter().position(|byte| *byte == b']').filter(|_| authority.starts_with(b"[")) {
        Some(end) => authority.get(..=end).unwrap_or_default(),
        None => split_once(authority, b':').0,
    };
    name.strip_suffix(b".").unwrap_or(name).to_ascii_lowercase()
}
