//! Finds the few alternatives that a request might match, so that a policy's length costs nothing.
//!
//! Each alternative is filed under one of its conditions: the one that the fewest others share.
//! The index may offer too many candidates, never too few; the matcher has the last word.

use std::borrow::Cow;
use std::collections::BTreeMap;

use ipnet::IpNet;

use super::matcher::spellings;
use super::request::Request;
use crate::policy::{Alternative, Condition, NormalPath, Segment, Source, Template};
use crate::units::{Secret, same, sort};

/// The number of a rule or override, and of one of its alternatives.
pub(super) type Candidate = (u32, u32);
pub(super) type Candidates = Vec<Candidate>;

/// Up to this many alternatives, trying each is cheaper than looking them up.
const FEW: usize = 3;

#[derive(Default)]
pub(super) struct Index {
    unfiled: Vec<Candidate>,
    paths: Option<Node>,
    shelves: Vec<Shelf>,
}

/// The alternatives that are filed under one source.
struct Shelf {
    source: Source,
    /// The prefix lengths in use, when the source is an address.
    prefixes: Vec<u8>,
    by_value: BTreeMap<Vec<u8>, Vec<Candidate>>,
}

/// A trie of path templates, one segment per level.
#[derive(Default)]
struct Node {
    /// Sorted by the mark of their text.
    literals: Vec<(u64, Vec<u8>, Node)>,
    any: Option<Box<Node>>,
    ending_here: Vec<Candidate>,
    open_ended: Vec<Candidate>,
}

#[derive(Clone, Copy)]
enum Handle<'a> {
    Paths(&'a [Template]),
    Values(&'a Condition),
}

impl Handle<'_> {
    fn all(alternative: &Alternative) -> impl Iterator<Item = Handle<'_>> {
        let listed = alternative.conditions.iter().filter(|it| !it.any && !matches!(it.source, Source::Capture(_)));
        alternative.paths.as_deref().map(Handle::Paths).into_iter().chain(listed.map(Handle::Values))
    }

    /// The same for two handles that pick out the same requests.
    fn identity(self) -> u64 {
        let mut digest = Secret::PUBLIC.digest();
        match self {
            Self::Paths(templates) => {
                for segment in templates.iter().flat_map(|template| &template.0) {
                    digest.part(0, if let Segment::Literal(text) = segment { text } else { b"" });
                }
            }
            Self::Values(condition) => {
                digest.part(1, condition.source.to_string().as_bytes());
                for value in shelf_values(condition) {
                    digest.part(2, &value);
                }
            }
        }
        digest.finish().0
    }
}

fn shelf_values(condition: &Condition) -> impl Iterator<Item = Vec<u8>> {
    condition.values.iter().cloned().chain(condition.networks.iter().map(|network| network_value(*network).to_vec()))
}

fn network_value(network: IpNet) -> [u8; 17] {
    let address = match network.trunc() {
        IpNet::V4(network) => network.addr().to_ipv6_mapped(),
        IpNet::V6(network) => network.addr(),
    };
    let mut value = [network.prefix_len(); 17];
    value.iter_mut().zip(address.octets()).for_each(|(byte, octet)| *byte = octet);
    value
}

impl Index {
    /// Indexes the `match` of each rule, or of each override.
    pub fn new(matches: &[&[Alternative]]) -> Self {
        let mut alternatives: Vec<(Candidate, &Alternative)> = Vec::new();
        for (owner, when) in (0..).zip(matches) {
            alternatives.extend((0..).zip(*when).map(|(number, alternative)| ((owner, number), alternative)));
        }
        let mut identities: Vec<u64> =
            alternatives.iter().flat_map(|it| Handle::all(it.1)).map(Handle::identity).collect();
        sort(&mut identities);
        let sharers = |handle: &Handle<'_>| {
            let own = handle.identity();
            identities.partition_point(|other| *other <= own) - identities.partition_point(|other| *other < own)
        };
        let mut index = Self::default();
        for &(candidate, alternative) in &alternatives {
            // A path is nearly always needed anyway, so it wins unless many others have the same.
            let crowd =
                |handle: &Handle<'_>| sharers(handle).saturating_sub(if let Handle::Paths(_) = handle { 8 } else { 0 });
            match Handle::all(alternative).min_by_key(crowd).filter(|_| alternatives.len() > FEW) {
                None => index.unfiled.push(candidate),
                Some(Handle::Values(condition)) => index.shelve(condition, candidate),
                Some(Handle::Paths(templates)) => {
                    templates
                        .iter()
                        .for_each(|template| index.paths.get_or_insert_default().insert(&template.0, candidate));
                }
            }
        }
        index
    }

    fn shelve(&mut self, condition: &Condition, candidate: Candidate) {
        if !self.shelves.iter().any(|shelf| shelf.source == condition.source) {
            self.shelves.push(Shelf {
                source: condition.source.clone(),
                prefixes: Vec::new(),
                by_value: BTreeMap::new(),
            });
        }
        for shelf in self.shelves.iter_mut().filter(|shelf| shelf.source == condition.source) {
            shelf_values(condition).for_each(|value| shelf.by_value.entry(value).or_default().push(candidate));
            for bits in condition.networks.iter().map(IpNet::prefix_len) {
                if !shelf.prefixes.contains(&bits) {
                    shelf.prefixes.push(bits);
                }
            }
        }
    }

    /// The candidates, in the policy's order.
    #[inline(always)]
    pub fn candidates<'a>(&'a self, request: &Request<'a>) -> Cow<'a, [Candidate]> {
        if self.paths.is_none() && self.shelves.is_empty() {
            Cow::Borrowed(&self.unfiled)
        } else {
            Cow::Owned(self.look_up(request))
        }
    }

    #[inline(never)]
    fn look_up<'a>(&'a self, request: &Request<'a>) -> Candidates {
        let mut found = Candidates::with_capacity(8);
        add(&mut found, &self.unfiled);
        if let Some(root) = &self.paths {
            root.collect(request.path(), 0, &mut found);
        }
        for shelf in &self.shelves {
            shelf.collect(request, &mut found);
        }
        if !found.is_sorted_by(|a, b| a < b) {
            sort(&mut found);
            found.dedup();
        }
        found
    }
}

#[inline(always)]
fn add(found: &mut Candidates, more: &[Candidate]) {
    more.iter().for_each(|candidate| found.push(*candidate));
}

impl Shelf {
    #[inline(never)]
    fn collect<'a>(&'a self, request: &Request<'a>, found: &mut Candidates) {
        let mut look_up = |value: &[u8]| found.extend_from_slice(self.by_value.get(value).map_or(&[], Vec::as_slice));
        if !self.source.is_address() {
            // A repeat would add the same candidates again.
            let mut values = request.values(&self.source, None);
            sort(&mut values);
            values.dedup();
            for value in values {
                spellings(&self.source, &value).for_each(&mut look_up);
            }
        } else if let Some(address) = request.address(&self.source) {
            let networks = self.prefixes.iter().filter_map(|bits| IpNet::new(address, *bits).ok());
            networks.for_each(|network| look_up(&network_value(network)));
        }
    }
}

impl Node {
    #[inline(always)]
    fn child(&self, text: &[u8]) -> Option<&Self> {
        let mark = mark(text);
        let alike = self.literals.get(self.literals.partition_point(|literal| literal.0 < mark)..)?;
        alike
            .iter()
            .take_while(|literal| literal.0 == mark)
            .find(|literal| same(&literal.1, text))
            .map(|literal| &literal.2)
    }

    fn insert(&mut self, segments: &[Segment], candidate: Candidate) {
        match segments.split_first() {
            None => self.ending_here.push(candidate),
            Some((Segment::Rest(_), _)) => self.open_ended.push(candidate),
            Some((Segment::One(_), rest)) => self.any.get_or_insert_default().insert(rest, candidate),
            Some((Segment::Literal(text), rest)) => {
                if self.child(text).is_none() {
                    let at = self.literals.partition_point(|literal| literal.0 < mark(text));
                    self.literals.insert(at, (mark(text), text.clone(), Self::default()));
                }
                if let Some((.., child)) = self.literals.iter_mut().find(|literal| literal.1 == *text) {
                    child.insert(rest, candidate);
                }
            }
        }
    }

    /// Goes no deeper than the longest template.
    fn collect(&self, path: &NormalPath, mut depth: usize, found: &mut Candidates) {
        let mut node = self;
        loop {
            add(found, &node.open_ended);
            let Some(segment) = path.segment(depth) else { return add(found, &node.ending_here) };
            depth += 1;
            node = match (node.child(segment), &node.any) {
                (Some(literal), Some(any)) => {
                    literal.collect(path, depth, found);
                    any
                }
                (Some(literal), None) => literal,
                (None, Some(any)) => any,
                (None, None) => return,
            };
        }
    }
}

/// A number that tells most segments apart: from the length, and the first and last eight bytes.
#[inline(always)]
fn mark(text: &[u8]) -> u64 {
    match (text.first_chunk(), text.last_chunk()) {
        (Some(first), Some(last)) => {
            u64::from_le_bytes(*first).rotate_left(text.len() as u32) ^ u64::from_le_bytes(*last)
        }
        _ => text.iter().fold(1, |mark, byte| mark << 8 | u64::from(*byte)),
    }
}
