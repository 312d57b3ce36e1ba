//! Where model APIs put their token counts, for the Envoy filters that copy them into the metadata `llm`.

use serde::Serialize;
use tidegate::policy::Policy;

use crate::needs::{self, MODEL_METADATA};

/// A key of the metadata, and the places in a JSON document that may fill it. The last that is present counts.
type Field = (&'static str, &'static [&'static str]);

const OF_REQUEST: [Field; 2] =
    [("model", &["model"]), ("max_tokens", &["max_tokens", "max_completion_tokens", "max_output_tokens"])];

/// Those under `message` and `response` are only in streams, of Anthropic's Messages and OpenAI's Responses.
const INPUT: &[&str] =
    &["usage.prompt_tokens", "usage.input_tokens", "message.usage.input_tokens", "response.usage.input_tokens"];
/// Anthropic's `message.usage.output_tokens` is left out: it comes first, so it would pass for the whole count.
const OUTPUT: &[&str] = &["usage.completion_tokens", "usage.output_tokens", "response.usage.output_tokens"];
const TOKENS: [Field; 2] = [("input_tokens", INPUT), ("output_tokens", OUTPUT)];
/// Anthropic counts these beside the input tokens, and OpenAI among them.
const CACHED: [Field; 2] = [
    ("cache_write_tokens", &["usage.cache_creation_input_tokens", "message.usage.cache_creation_input_tokens"]),
    ("cache_read_tokens", &["usage.cache_read_input_tokens", "message.usage.cache_read_input_tokens"]),
];

#[derive(Serialize)]
struct Rule {
    key: &'static str,
    path: Vec<&'static str>,
    /// Whether it gives the key 0 for want of a value, so that an answer without one is still measured whole.
    is_zero: bool,
}

/// What `filters.yaml` is told: a rule for each place of each key that the policy reads.
#[derive(Serialize)]
pub struct Rules {
    request: Vec<Rule>,
    response: Vec<Rule>,
    stream: Vec<Rule>,
}

impl Rules {
    /// `None` if the policy reads none of the keys.
    pub fn new(policy: &Policy, warnings: &mut Vec<String>) -> Option<Self> {
        let (mut early, mut late) = (needs::model_fields(policy), needs::model_terms(policy));
        let rules = |fields: &[Field], read: &[&str], is_zero| {
            let places = fields.iter().filter(|(key, _)| read.contains(key));
            let places = places.flat_map(|(key, own)| if is_zero { INPUT } else { own }.iter().map(|it| (*key, it)));
            places.map(|(key, place)| Rule { key, path: place.split('.').collect(), is_zero }).collect::<Vec<_>>()
        };
        let counts = || {
            let all = [rules(&TOKENS, &late, false), rules(&CACHED, &late, true), rules(&CACHED, &late, false)];
            all.into_iter().flatten()
        };
        let found = Self {
            request: rules(&OF_REQUEST, &[&early[..], &late].concat(), false),
            response: counts().filter(|rule| rule.path[0] == "usage").collect(),
            stream: counts().collect(),
        };
        early.retain(|key| found.request.iter().all(|rule| rule.key != *key));
        late.retain(|key| found.request.iter().chain(&found.stream).all(|rule| rule.key != *key));
        let names = |fields: &[Field]| fields.iter().map(|(key, _)| *key).collect::<Vec<_>>().join(", ");
        warnings.extend(early.iter().chain(&late).map(|key| {
            format!(
                "nothing here sets {MODEL_METADATA}{key} in time; a request gives {}, and a response gives a cost {}",
                names(&OF_REQUEST),
                names(&[TOKENS, CACHED].concat())
            )
        }));
        (!found.request.is_empty() || !found.stream.is_empty()).then_some(found)
    }
}
