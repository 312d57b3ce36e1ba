# A backend that can work on four requests at once, shared fairly between tenants. One tenant alone may use
# all four. When others come, each freed slot goes to whoever has the fewest for their weight.
#
# `jwt:org` and `jwt:weight` need Envoy's jwt_authn ahead of Tidegate, with `payload_in_metadata: jwt_payload`.
# `query:tenant` is for the demo, whose /slow takes a second. Take it out: a client could pose as many tenants.
#
# Try: curl -sZ --no-progress-meter --parallel-immediate -w 'HTTP/%{http_version} %{http_code} after %{time_total} s: %{url}\n' -o /dev/null 'http://127.0.0.1:10000/slow?tenant=heavy&n=[1-20]' -o /dev/null 'http://127.0.0.1:10000/slow?tenant=light'
namespace: fair-backend

limits:
  backend:
    show_key: true
    concurrency:
      max: 4
      max_wait: 3500ms
      share: ["jwt:org | query:tenant"]
      weight: {from: "jwt:weight", default: 1, max: 100}
