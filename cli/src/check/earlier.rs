//! An index of the alternatives of earlier rules, which finds one that matches all that a later one does.
//!
//! Each value in a `match` gets a number, its term. An alternative is shelved under the terms of just one of its
//! fields, since whatever it covers must fit that field too. The bounds here can hide a cover, but never invent one.

use std::collections::BTreeMap;

use foldhash::HashMap;
use ipnet::IpNet;
use tidegate::policy::{Alternative, Condition, Search, Segment, Source, Template};

/// The most alternatives that one is compared with, and the most templates that one path is followed along.
const MAX_COMPARED: usize = 1_000;
/// The longest name in DNS.
const MAX_HOST: usize = 255;

/// What a field of a `match` is about: the path, or a source.
type Subject = usize;
const PATH: Subject = 0;

type Term = usize;
/// The template `/`.
const ROOT: Term = 0;

#[derive(PartialEq, Eq, Hash)]
enum Pattern<'a> {
    Any(Subject),
    Value(Subject, &'a [u8]),
    Network(Subject, IpNet),
    Matcher(Subject, &'a [u8]),
    /// These four are a template with one more segment.
    Literal(Term, &'a [u8]),
    Part(Term, &'a [u8], &'a [u8]),
    One(Term),
    Rest(Term),
}

/// A field of an earlier alternative, with its terms in order.
type Offer = (Subject, Vec<Term>);
/// A field of a later alternative. For each of its values, it has the terms that cover that value.
type Ask = (Subject, Vec<Vec<Term>>);

pub(super) struct Earlier<'a> {
    search: &'a Search,
    /// One name captures different segments in different templates, so a capture goes with the number of its paths.
    subjects: BTreeMap<(&'a Source, usize), Subject>,
    paths: BTreeMap<&'a Option<Vec<Template>>, usize>,
    terms: HashMap<Pattern<'a>, Term>,
    /// Each with its rule, in the policy's order.
    alternatives: Vec<(usize, Vec<Offer>)>,
    shelves: HashMap<Term, Vec<usize>>,
}

impl<'a> Earlier<'a> {
    pub fn new(search: &'a Search) -> Self {
        let (subjects, paths, terms, alternatives, shelves) = Default::default();
        Self { search, subjects, paths, terms, alternatives, shelves }
    }

    pub fn add(&mut self, rule: usize, alternative: &'a Alternative) {
        if alternative.conditions.iter().any(|condition| condition.negated) {
            return;
        }
        let mut offers = Vec::new();
        for (subject, condition) in self.conditions(alternative) {
            let values = condition.values.iter().map(|value| Pattern::Value(subject, value));
            let networks = condition.networks.iter().map(|network| Pattern::Network(subject, *network));
            let matchers = condition.patterns.iter().map(|spelling| Pattern::Matcher(subject, spelling));
            let patterns = values.chain(networks).chain(matchers).chain(condition.any.then_some(Pattern::Any(subject)));
            offers.push((subject, patterns.map(|pattern| self.term(pattern)).collect::<Vec<_>>()));
        }
        let paths = match &alternative.paths {
            Some(templates) => templates.iter().map(|template| self.template(template)).collect(),
            None => vec![self.term(Pattern::Rest(ROOT))],
        };
        offers.push((PATH, paths));
        for (_, terms) in &mut offers {
            terms.sort_unstable();
            terms.dedup();
        }
        let crowd = |terms: &&Vec<Term>| terms.iter().map(|term| self.shelf(*term).len()).max();
        for term in offers.iter().map(|(_, terms)| terms).min_by_key(crowd).into_iter().flatten() {
            self.shelves.entry(*term).or_default().push(self.alternatives.len());
        }
        self.alternatives.push((rule, offers));
    }

    /// The first rule with an alternative that matches every request that `later` does.
    pub fn deciding(&mut self, later: &'a Alternative) -> Option<usize> {
        let every_path = [Template(vec![Segment::Rest(String::new())])];
        let templates = later.paths.as_deref().unwrap_or(&every_path);
        let conditions = self.conditions(later);
        // Leaving a condition out only asks for a wider cover.
        let known = conditions.iter().filter(|(_, it)| !it.negated && it.templates.is_empty());
        let mut asks: Vec<Ask> = known.map(|(subject, it)| (*subject, self.covering(*subject, it))).collect();
        asks.push((PATH, templates.iter().map(|template| self.covering_path(template)).collect()));
        asks.sort_by_key(|(subject, _)| *subject);
        // A cover has a term for every value of a field, so any one value leads to it.
        let crowd = |terms: &&Vec<Term>| terms.iter().map(|term| self.shelf(*term).len()).sum::<usize>();
        let terms = asks.iter().filter_map(|(_, values)| values.iter().min_by_key(crowd)).flatten();
        let mut shelves: Vec<_> = terms.map(|term| self.shelf(*term)).collect();
        shelves.sort_by_key(|shelf| shelf.len());
        let compared = shelves.into_iter().flatten().take(MAX_COMPARED).map(|index| &self.alternatives[*index]);
        compared.filter(|(_, offers)| offers.iter().all(|offer| meets(offer, &asks))).map(|(rule, _)| *rule).min()
    }

    fn shelf(&self, term: Term) -> &[usize] {
        self.shelves.get(&term).map_or(&[], Vec::as_slice)
    }

    fn conditions(&mut self, alternative: &'a Alternative) -> Vec<(Subject, &'a Condition)> {
        let next = self.paths.len();
        let paths = *self.paths.entry(&alternative.paths).or_insert(next);
        let numbered = |condition: &'a Condition| {
            let scope = if matches!(condition.source, Source::Capture(_)) { paths } else { 0 };
            let next = PATH + 1 + self.subjects.len();
            (*self.subjects.entry((&condition.source, scope)).or_insert(next), condition)
        };
        alternative.conditions.iter().map(numbered).collect()
    }

    fn term(&mut self, pattern: Pattern<'a>) -> Term {
        let next = ROOT + 1 + self.terms.len();
        *self.terms.entry(pattern).or_insert(next)
    }

    fn template(&mut self, template: &'a Template) -> Term {
        template.0.iter().fold(ROOT, |start, segment| match segment {
            Segment::Literal(text) => self.term(Pattern::Literal(start, text)),
            Segment::Part { before, after, .. } => self.term(Pattern::Part(start, before, after)),
            Segment::One(_) => self.term(Pattern::One(start)),
            Segment::Rest(_) => self.term(Pattern::Rest(start)),
        })
    }

    fn known<'b>(&'b self, patterns: impl IntoIterator<Item = Pattern<'b>>) -> Vec<Term> {
        patterns.into_iter().filter_map(|pattern| self.terms.get(&pattern).copied()).collect()
    }

    fn covering(&self, subject: Subject, condition: &Condition) -> Vec<Vec<Term>> {
        let any = || [Pattern::Any(subject)];
        if condition.any {
            return vec![self.known(any())];
        }
        let values = condition.values.iter().map(|value| {
            let is_domain = |at: &usize| condition.source == Source::Host && value[*at] == b'.';
            let domains = (1..value.len()).rev().take(MAX_HOST).filter(is_domain);
            // A host that starts with a dot stands for many.
            let is_one = condition.source != Source::Host || !value.starts_with(b".");
            let fitting = if is_one { self.search.fitting(&[value]) } else { Vec::new() };
            let matchers = fitting.iter().map(|spelling| Pattern::Matcher(subject, spelling));
            self.known(domains.chain([0]).map(|at| Pattern::Value(subject, &value[at..])).chain(matchers).chain(any()))
        });
        let networks = condition.networks.iter().map(|network| {
            let around = std::iter::successors(Some(*network), IpNet::supernet);
            self.known(around.map(|outer| Pattern::Network(subject, outer)).chain(any()))
        });
        let matchers =
            condition.patterns.iter().map(|it| self.known([Pattern::Matcher(subject, it), Pattern::Any(subject)]));
        values.chain(networks).chain(matchers).collect()
    }

    fn covering_path(&self, template: &Template) -> Vec<Term> {
        let (mut starts, mut found) = (vec![ROOT], Vec::new());
        for segment in &template.0 {
            found.extend(self.known(starts.iter().copied().map(Pattern::Rest)));
            let wild = starts.iter().copied().map(Pattern::One);
            starts = match segment {
                Segment::Literal(text) => {
                    self.known(starts.iter().map(|start| Pattern::Literal(*start, text)).chain(wild))
                }
                Segment::Part { before, after, .. } => {
                    self.known(starts.iter().map(|start| Pattern::Part(*start, before, after)).chain(wild))
                }
                Segment::One(_) => self.known(wild),
                Segment::Rest(_) => return found,
            };
            starts.truncate(MAX_COMPARED);
        }
        found.extend(self.known(starts.iter().copied().map(Pattern::Rest)));
        found.extend(starts);
        found
    }
}

/// Whether a field of the later alternative allows only what `offer` does. `asks` is in order of subject.
fn meets((subject, offered): &Offer, asks: &[Ask]) -> bool {
    let alike = asks[asks.partition_point(|(own, _)| own < subject)..].iter().take_while(|(own, _)| own == subject);
    let is_covered = |terms: &Vec<Term>| terms.iter().any(|term| offered.binary_search(term).is_ok());
    alike.take(MAX_COMPARED).any(|(_, values)| values.iter().all(is_covered))
}
