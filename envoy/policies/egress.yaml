# Gates for calls going out to GitHub, GitLab and Azure DevOps. When a tool throttles a credential, that
# credential's calls wait here until the reset. envoy/egress.yaml runs this policy.
#
# A `max_wait` of 16 minutes sits out the default reset of 15. Envoy's stream_idle_timeout and the client's own
# timeout must be longer still. Calls with no credential share one gate, as they share one address at the tool.
namespace: egress

limits:
  # GitHub keeps a budget for each of these four. Its secondary limits spend none, and count as `unknown`.
  github-core:
    key: ["header:authorization"]
    upstream: {default_reset: 15m, max_wait: 16m, budgets: [core, unknown]}
  github-search:
    key: ["header:authorization"]
    upstream: {default_reset: 15m, max_wait: 16m}
  github-code-search:
    key: ["header:authorization"]
    upstream: {default_reset: 15m, max_wait: 16m}
  github-graphql:
    key: ["header:authorization"]
    upstream: {default_reset: 15m, max_wait: 16m}
  # Any other budget, such as that for SBOMs or the audit log, holds only the path that spent it.
  github-endpoint:
    key: ["header:authorization", method, path]
    upstream: {default_reset: 15m, max_wait: 16m, except_budgets: [core, unknown]}
  # GitLab's limit on the whole API.
  gitlab:
    key: ["header:private-token | header:job-token | header:authorization | query:private_token | query:job_token | query:access_token"]
    upstream:
      default_reset: 15m
      max_wait: 16m
      budgets: [throttle_authenticated_api, throttle_unauthenticated_api, throttle_unauthenticated]
  # Its limits on single endpoints show no budget spent, and may give no time. Most last a minute.
  gitlab-endpoint:
    key:
      - "header:private-token | header:job-token | header:authorization | query:private_token | query:job_token | query:access_token"
      - method
      - path
    upstream:
      default_reset: 1m
      max_wait: 16m
      except_budgets: [throttle_authenticated_api, throttle_unauthenticated_api, throttle_unauthenticated]
  # Git and raw files are counted apart from the API.
  gitlab-web:
    key: ["header:private-token | header:job-token | header:authorization | query:private_token | query:job_token | query:access_token"]
    upstream: {default_reset: 15m, max_wait: 16m}
  azure-devops:
    key: ["header:authorization"]
    upstream: {default_reset: 15m, max_wait: 16m}

rules:
  # Asking GitHub what is left costs nothing, and works while the budget is spent.
  - {name: github-rate-limit, match: [{host: api.github.com, path: /rate_limit}], limits: []}
  - {name: github-code-search, match: [{host: api.github.com, path: /search/code}], limits: [github-code-search]}
  - {name: github-search, match: [{host: api.github.com, path: "/search/{*rest}"}], limits: [github-search]}
  - {name: github-graphql, match: [{host: api.github.com, path: /graphql}], limits: [github-graphql]}
  - {name: github-core, match: [{host: api.github.com}], limits: [github-core, github-endpoint]}
  - {name: gitlab, match: [{host: gitlab.com, path: "/api/{*rest}"}], limits: [gitlab, gitlab-endpoint]}
  - {name: gitlab-web, match: [{host: gitlab.com}], limits: [gitlab-web]}
  - {name: azure-devops, match: [{host: dev.azure.com}], limits: [azure-devops]}
