# A gateway to OpenAI's and Anthropic's APIs, or to servers that speak them, with token budgets for each
# minute and each month. `tidegate render` adds the Envoy filters that read the model's name and the token
# counts into the metadata `llm`. docs/model-gateway.md is the guide.
#
# Try: curl -si -H 'content-type: application/json' -d '{"model": "large"}' 'http://127.0.0.1:10000/v1/chat/completions?call=[1-3]'
namespace: model-gateway
usage_path: /v1/rate_limit
# Every line of the access log then has the caller's key and what the call cost.
filter_state: all

limits:
  # A call that costs more than is left puts its caller in debt, which the refill must pay off first.
  tokens-per-minute:
    key: ["jwt:sub | ip"]
    bucket: {capacity: 40000, every: 1m, max_debt: 10000000}
    cost: &tokens
      estimate: 1000
      sum:
        - {property: metadata.filter_metadata.llm.input_tokens}
        - {property: metadata.filter_metadata.llm.output_tokens, times: 5}
        - {property: metadata.filter_metadata.llm.cache_write_tokens, times: 1.25}
        - {property: metadata.filter_metadata.llm.cache_read_tokens, times: 0.1}
      # For a call with no counts: a token for every 4 bytes, and 100 tokens of output for every second.
      otherwise: {per_mib: 262144, per_second: 500}
      # An error is free. A call that timed out is not, since the model was working.
      statuses: [200, 504]

  # Add `fleet` before you sell this: without it each Envoy counts alone, and a restart forgets the month.
  tokens-per-month:
    key: ["jwt:sub | ip"]
    bucket:
      capacity: {from: "jwt:monthly_tokens", default: 10000000, max: 10000000000}
      every: 1mo
      align: utc
      max_debt: 10000000
    cost: *tokens
    # OpenAI's and Anthropic's clients then raise at once, and do not try again.
    response:
      headers: {x-should-retry: "false"}

  # Costs are known only afterwards, so this bounds how far a caller can overshoot.
  parallel-calls:
    key: ["jwt:sub | ip"]
    concurrency: {max: 8}

  requests-per-minute:
    key: ["jwt:sub | ip"]
    bucket: {capacity: 500, every: 1m}

rules:
  # The size of a compressed prompt says little of its tokens.
  - name: compressed-prompt
    match: [{"header:content-encoding": "*"}]
    deny: true
    response: {status: 415, body: Send the request uncompressed.}
  - name: no-inference
    match:
      - {method: {not: POST}}
      - {path: [/v1/messages/count_tokens, /v1/responses/input_tokens]}
    limits: [requests-per-minute]
  # The discount is the exception, so a call whose model cannot be read pays in full.
  - name: small-model
    match:
      - {"property:metadata.filter_metadata.llm.model": [{suffix: -mini}, {contains: haiku}]}
    limits:
      - {name: tokens-per-minute, weight: 0.2}
      - {name: tokens-per-month, weight: 0.2}
      - parallel-calls
      - requests-per-minute
  - name: inference
    limits: [tokens-per-minute, tokens-per-month, parallel-calls, requests-per-minute]
