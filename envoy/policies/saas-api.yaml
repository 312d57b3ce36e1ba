# A public API with plans. Each account has a limit per second and a quota per day, both set by the
# `plan` claim of its token. A caller without a verified token counts by address, on the free plan.
# `jwt:` sources need Envoy's jwt_authn ahead of Tidegate, with `payload_in_metadata: jwt_payload`.
#
# Try: curl -si -X POST 'http://127.0.0.1:10000/login?attempt=[1-6]'
# Try: curl -si 'http://127.0.0.1:10000/items/[1-30]'
namespace: saas-api
dialects: [x-ratelimit, ietf]

limits:
  per-second:
    key: ["jwt:sub | ip"]
    bucket: {capacity: 10, refill: 5, every: 1s}
    overrides:
      - {match: [{"jwt:plan": enterprise}], bucket: {capacity: 1000, refill: 500}}
      - {match: [{"jwt:plan": pro}], bucket: {capacity: 100, refill: 50}}

  # Starts again at midnight UTC. Without `fleet`, each Envoy counts alone and a restart forgets the day.
  per-day:
    key: ["jwt:sub | ip"]
    bucket: {capacity: 1000, every: 1d, stepped: true, align: utc}
    overrides:
      - {match: [{"jwt:plan": enterprise}], unlimited: true}
      - {match: [{"jwt:plan": pro}], bucket: {capacity: 100000, refill: 100000}}

  # Only attempts that the upstream turns down count, and the headers do not say how many are left.
  failed-logins:
    key: [ip]
    bucket: {capacity: 5, every: 15m}
    cost: {statuses: [401, 403]}
    headers: false

# The addresses are from the ranges kept for documentation. Put your own in their place.
rules:
  - name: block-list
    match: [{ip: [198.51.100.0/24, "2001:db8:bad::/48"]}]
    deny: true
  - name: allow-list
    match: [{ip: [192.0.2.0/24]}, {method: [GET, HEAD], path: /healthz}]
    limits: []
  - name: login
    match: [{method: POST, path: /login}]
    limits: [failed-logins]
    continue: true
  - name: api
    limits: [per-second, per-day]
