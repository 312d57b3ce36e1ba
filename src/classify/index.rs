//! Finds the few alternatives that a request might match, so that a policy's length costs nothing.
//!
//! Each alternative is filed under one of its conditions: the one that the fewest others share.
//! The index may offer too many candidates, never too few; the matcher has the last word.

use std::borrow::Cow;

use ipnet::IpNet;

use super::request::Request;
use super::values::place_in;
use crate::policy::{Alternative, Condition, NormalPath, Segment, Source, Template};
use crate::units::{Secret, ranked, same, sort};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Candidate {
    /// The number of a rule or override, and of one of its alternatives.
    pub owner: usize,
    pub alternative: usize,
    /// The first of its templates that the path fits, if it was filed by its paths.
    pub fitting: Option<usize>,
}

/// Up to this many alternatives, trying each is cheaper than looking them up.
const FEW: usize = 3;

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
    /// Sorted, and each with the candidates at the same place in `filed`.
    values: Vec<Vec<u8>>,
    filed: Vec<Vec<Candidate>>,
    /// Whether `values` are the spellings of string matchers.
    of_patterns: bool,
}

/// A trie of path templates, one segment per level.
#[derive(Default)]
struct Node {
    /// Sorted by the mark of their text, then by their text.
    literals: Vec<(u64, Vec<u8>, Node)>,
    any: Option<Box<Node>>,
    /// For each pair of lengths of the text before and after a capture, a node whose literals are those texts joined.
    parts: Vec<([u8; 2], Node)>,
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
        let can_file = |it: &&Condition| !it.any && !it.negated && !matches!(it.source, Source::Capture(_));
        let listed = alternative.conditions.iter().filter(can_file).filter(|it| it.templates.is_empty());
        alternative.paths.as_deref().map(Handle::Paths).into_iter().chain(listed.map(Handle::Values))
    }

    /// The same for two handles that pick out the same requests.
    fn identity(self) -> u64 {
        let mut digest = Secret::PUBLIC.digest();
        match self {
            Self::Paths(templates) => {
                for segment in templates.iter().flat_map(|template| &template.0) {
                    match segment {
                        Segment::Literal(text) => digest.part(0, text),
                        Segment::Part { before, after, .. } => digest.part(3, before).part(3, after),
                        _ => digest.part(0, b""),
                    };
                }
            }
            Self::Values(condition) => {
                digest.part(1, condition.source.to_string().as_bytes());
                for value in shelf_values(condition, false).chain(shelf_values(condition, true)) {
                    digest.part(2, &value);
                }
            }
        }
        digest.finish().0
    }
}

fn shelf_values(condition: &Condition, of_patterns: bool) -> impl Iterator<Item = Vec<u8>> {
    let (texts, networks) =
        if of_patterns { (&condition.patterns, &[][..]) } else { (&condition.values, &*condition.networks) };
    texts.iter().cloned().chain(networks.iter().map(|network| network_value(*network).to_vec()))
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

/// The items that share a name, in the order of the names.
fn grouped<T: Copy>(items: &[(Vec<u8>, T)]) -> Vec<(&[u8], Vec<T>)> {
    let mut groups = Vec::new();
    for group in ranked(items.iter().map(|item| item.0.as_slice())).chunk_by(|a, b| a.0 == b.0) {
        let members = group.iter().filter_map(|it| Some(items.get(it.1)?.1)).collect();
        groups.push((group.first().map(|it| it.0).unwrap_or_default(), members));
    }
    groups
}

impl Index {
    /// Indexes the `match` of each rule, or of each override.
    pub fn new(matches: &[&[Alternative]]) -> Self {
        let mut alternatives: Vec<(Candidate, &Alternative)> = Vec::new();
        for (owner, when) in matches.iter().enumerate() {
            let candidate = |alternative| Candidate { owner, alternative, fitting: None };
            alternatives.extend((0..).map(candidate).zip(*when));
        }
        let mut identities: Vec<u64> =
            alternatives.iter().flat_map(|it| Handle::all(it.1)).map(Handle::identity).collect();
        sort(&mut identities);
        let sharers = |handle: &Handle<'_>| {
            let own = handle.identity();
            identities.partition_point(|other| *other <= own) - identities.partition_point(|other| *other < own)
        };
        let (mut unfiled, mut paths, mut shelved) = (Vec::new(), Vec::new(), Vec::new());
        for &(candidate, alternative) in &alternatives {
            // A path is nearly always needed anyway, so it wins unless many others have the same.
            let crowd =
                |handle: &Handle<'_>| sharers(handle).saturating_sub(if let Handle::Paths(_) = handle { 8 } else { 0 });
            match Handle::all(alternative).min_by_key(crowd).filter(|_| alternatives.len() > FEW) {
                None => unfiled.push(candidate),
                Some(Handle::Values(it)) => shelved.push((it.source.to_string().into_bytes(), (it, candidate))),
                Some(Handle::Paths(templates)) => {
                    for (number, template) in templates.iter().enumerate() {
                        paths.push((template.0.as_slice(), Candidate { fitting: Some(number), ..candidate }));
                    }
                }
            }
        }
        let mut shelves = Vec::new();
        for (_, conditions) in grouped(&shelved) {
            shelves.extend([false, true].into_iter().filter_map(|of_patterns| Shelf::new(&conditions, of_patterns)));
        }
        Self { unfiled, paths: (!paths.is_empty()).then(|| Node::new(&paths)), shelves }
    }

    /// The candidates, in the policy's order, and each once.
    #[inline(always)]
    pub fn candidates(&self, request: &Request<'_>) -> Cow<'_, [Candidate]> {
        let mut found = Cow::Borrowed(self.unfiled.as_slice());
        if let Some(root) = &self.paths {
            root.collect(request.path(), 0, &mut found);
        }
        for shelf in &self.shelves {
            shelf.collect(request, &mut found);
        }
        if let Cow::Owned(found) = &mut found {
            order(found);
        }
        found
    }
}

/// Most requests find one list of candidates, which is then not copied.
#[inline(always)]
fn add<'a>(found: &mut Cow<'a, [Candidate]>, more: &'a [Candidate]) {
    match (&**found, more) {
        (_, []) => {}
        ([], _) => *found = Cow::Borrowed(more),
        _ => append(found, more),
    }
}

#[cold]
fn append(found: &mut Cow<'_, [Candidate]>, more: &[Candidate]) {
    found.to_mut().extend_from_slice(more);
}

#[cold]
fn order(candidates: &mut Vec<Candidate>) {
    if !candidates.is_sorted() {
        sort(candidates);
    }
    candidates.dedup_by_key(|it| (it.owner, it.alternative));
}

impl Shelf {
    /// The conditions all have one source.
    fn new(conditions: &[(&Condition, Candidate)], of_patterns: bool) -> Option<Self> {
        let source = conditions.first()?.0.source.clone();
        let mut shelf = Self { source, prefixes: Vec::new(), values: Vec::new(), filed: Vec::new(), of_patterns };
        let mut listed = Vec::new();
        for (condition, candidate) in conditions {
            listed.extend(shelf_values(condition, of_patterns).map(|value| (value, *candidate)));
            for bits in condition.networks.iter().map(IpNet::prefix_len) {
                if !shelf.prefixes.contains(&bits) {
                    shelf.prefixes.push(bits);
                }
            }
        }
        for (value, mut candidates) in grouped(&listed) {
            order(&mut candidates);
            shelf.values.push(value.to_vec());
            shelf.filed.push(candidates);
        }
        (!shelf.values.is_empty()).then_some(shelf)
    }

    #[inline(never)]
    fn collect<'a>(&'a self, request: &Request<'_>, found: &mut Cow<'a, [Candidate]>) {
        let mut offer = |place: usize| {
            add(found, self.filed.get(place).map_or(&[], Vec::as_slice));
            false
        };
        if self.of_patterns {
            request.fitting(&self.source, None).any_in(false, &self.values, &mut offer);
        } else if !self.source.is_address() {
            request.values(&self.source, None).any_in(matches!(self.source, Source::Host), &self.values, &mut offer);
        } else if let Some(address) = request.address(&self.source) {
            let networks = self.prefixes.iter().filter_map(|bits| IpNet::new(address, *bits).ok());
            networks.filter_map(|network| place_in(&self.values, &network_value(network))).any(offer);
        }
    }
}

impl Node {
    /// From what is left of each template at this level.
    fn new(templates: &[(&[Segment], Candidate)]) -> Self {
        let (mut node, mut any, mut literals, mut parts) = (Self::default(), Vec::new(), Vec::new(), Vec::new());
        for &(segments, candidate) in templates {
            match segments.split_first() {
                None => node.ending_here.push(candidate),
                Some((Segment::Rest(_), _)) => node.open_ended.push(candidate),
                Some((Segment::One(_), rest)) => any.push((rest, candidate)),
                Some((Segment::Literal(text), rest)) => literals.push((marked(text), (rest, candidate))),
                Some((Segment::Part { before, after, .. }, rest)) => {
                    let lengths = [before.len() as u8, after.len() as u8];
                    parts.push(([&lengths[..], &marked(&[&before[..], after].concat())].concat(), (rest, candidate)));
                }
            }
        }
        order(&mut node.ending_here);
        order(&mut node.open_ended);
        node.any = (!any.is_empty()).then(|| Box::new(Self::new(&any)));
        grouped(&literals).into_iter().for_each(|(marked, below)| node.add_literal(marked, &below));
        for (name, below) in grouped(&parts) {
            let Some((lengths, marked)) = name.split_first_chunk() else { continue };
            if node.parts.last().is_none_or(|(own, _)| own != lengths) {
                node.parts.push((*lengths, Self::default()));
            }
            node.parts.last_mut().into_iter().for_each(|(_, part)| part.add_literal(marked, &below));
        }
        node
    }

    fn add_literal(&mut self, marked: &[u8], below: &[(&[Segment], Candidate)]) {
        let text = marked.get(size_of::<u64>()..).unwrap_or_default();
        self.literals.push((mark(text), text.to_vec(), Self::new(below)));
    }

    #[inline(always)]
    fn child(&self, text: &[u8]) -> Option<&Self> {
        let (mark, mut rest) = (mark(text), self.literals.as_slice());
        loop {
            let (before, [(own_mark, own, child), after @ ..]) = rest.split_at_checked(rest.len() / 2)? else {
                return None;
            };
            if *own_mark == mark && same(own, text) {
                return Some(child);
            }
            rest = if (mark, text) < (*own_mark, own) { before } else { after };
        }
    }

    /// Visits no node twice, and goes no deeper than the longest template.
    #[inline(never)]
    fn collect<'a>(&'a self, path: &NormalPath, depth: usize, found: &mut Cow<'a, [Candidate]>) {
        add(found, &self.open_ended);
        let Some(segment) = path.segment(depth) else { return add(found, &self.ending_here) };
        if let Some(literal) = self.child(segment) {
            literal.collect(path, depth + 1, found);
        }
        if let Some(any) = &self.any {
            any.collect(path, depth + 1, found);
        }
        if !self.parts.is_empty() {
            self.collect_parts(path, depth, found);
        }
    }

    #[cold]
    fn collect_parts<'a>(&'a self, path: &NormalPath, depth: usize, found: &mut Cow<'a, [Candidate]>) {
        for (lengths, part) in &self.parts {
            let ([before, after], segment) = (lengths.map(usize::from), path.segment(depth).unwrap_or_default());
            if let Some((start, [_, rest @ ..])) = segment.split_at_checked(before)
                && let Some(end) = rest.len().checked_sub(after).and_then(|at| rest.get(at..))
                && let Some(child) = part.child(&[start, end].concat())
            {
                child.collect(path, depth + 1, found);
            }
        }
    }
}

/// A text after its mark, so that it sorts as `literals` must.
fn marked(text: &[u8]) -> Vec<u8> {
    [mark(text).to_be_bytes().as_slice(), text].concat()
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
