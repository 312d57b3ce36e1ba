# Monthly quotas that are sold. Each organisation's quota and billing cycle come from its token, so a
# change of plan needs no change here. docs/paid-plans.md is the guide.
#
# `jwt:` sources need Envoy's jwt_authn ahead of Tidegate. Callers without a verified token share one quota.
#
# Try: curl -si -H "authorization: Bearer $TOKEN" 'http://127.0.0.1:10000/items/[1-6]'
# Try: curl -si -H "authorization: Bearer $TOKEN" http://127.0.0.1:10000/usage
# Try: curl -si -u "support:$PASSWORD" 'http://127.0.0.1:10000/.tidegate/key?limit=monthly&jwt:org=acme&jwt:quota=5'
# Try: curl -si -u "support:$PASSWORD" 'http://127.0.0.1:10000/.tidegate/top?limit=monthly'
# Try: curl -si -u "support:$PASSWORD" -X POST 'http://127.0.0.1:10000/.tidegate/reset?limit=monthly&jwt:org=acme'
namespace: paid-plans
usage_path: /usage
# The access log gets the key and the cost of every request, for billing.
filter_state: all

fleet: {cluster: redis, secret_env: TIDEGATE_SECRET, replicas: 3, timeout: 250ms}

limits:
  monthly:
    key: ["jwt:org"]
    show_key: true
    top: true
    bucket:
      capacity: {from: "jwt:quota", default: 1000, max: 100000000}
      every: 1mo
      align: {from: "jwt:cycle_start"}
    # Waiting a few seconds would not help, so clients are told not to try again.
    response: {status: 402, headers: {x-should-retry: "false"}}

  per-second:
    key: ["jwt:org"]
    show_key: true
    bucket:
      capacity: {from: "jwt:rate", default: 20, max: 10000}
      every: 1s

rules:
  # Of limits that all admit a request, the access log tells of the first.
  - name: api
    limits: [monthly, per-second]
