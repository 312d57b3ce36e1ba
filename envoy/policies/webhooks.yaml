# Webhooks for tools that throttle. While a tool is throttled, its events are stored in Redis and answered 202.
# After the reset they are delivered in order, one at a time. `make run POLICY=webhooks` shows it.
#
# Whoever can reach the filter can fill the queue, so authenticate senders before it.
#
# Try: curl -si -d '{}' 'http://127.0.0.1:10000/hooks/tracker?event=[10-18]'
namespace: webhooks

fleet: {cluster: redis, secret_env: TIDEGATE_SECRET, replicas: 2, timeout: 1s}

limits:
  events:
    key: ["path:tool"]
    show_key: true
    upstream:
      default_reset: 15m
      release_rate: 10
      defer: {methods: [POST], max_body: 1048576, max_events: 100000, keep: 7d, max_attempts: 8}

rules:
  - name: hooks
    match: [{method: POST, path: "/hooks/{tool}/{*rest}"}]
    limits: [events]
