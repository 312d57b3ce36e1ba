# Tidegate as an egress proxy. Clients send it plain HTTP, and it reaches each host below over verified
# TLS. Any other host gets 404. For example: curl --proxy http://127.0.0.1:10000 http://api.github.com/
# Written by `tidegate render`.
admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}

# These turn the namespace and the limit into labels at /stats/prometheus.
stats_config:
  stats_tags:
  - tag_name: tidegate_namespace
    regex: '^wasmcustom\.tidegate\.(([\w-]+)\.)'
  - tag_name: tidegate_limit
    regex: '^wasmcustom\.tidegate\.[\w-]+\.limit\.(([\w-]+)\.)'

static_resources:
  listeners:
  - name: egress
    address:
      socket_address: {address: 127.0.0.1, port_value: 10000}
    # A waiting upload fills Envoy's buffers. This and the HTTP/2 stream window keep each one small.
    per_connection_buffer_limit_bytes: 32768
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: egress
          # Without this a client picks its own `ip` through X-Forwarded-For.
          # Behind a load balancer, xff_num_trusted_hops is needed too.
          use_remote_address: true
          # The upstreams have no use for our clients' addresses.
          skip_xff_append: true
          generate_request_id: false
          strip_any_host_port: true
          http2_protocol_options:
            initial_stream_window_size: 65536
            initial_connection_window_size: 1048576
          # This runs while a request waits, so keep it above the policy's longest wait.
          # A route's timeout starts only once the request has been released.
          stream_idle_timeout: 1200s
          # `tidegate replay` reads this log.
          access_log:
          - name: envoy.access_loggers.stdout
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
              log_format:
                json_format:
                  start_time: "%START_TIME%"
                  downstream_remote_address: "%DOWNSTREAM_REMOTE_ADDRESS%"
                  method: "%REQ(:METHOD)%"
                  authority: "%REQ(:AUTHORITY)%"
                  # Without the query, where some APIs accept a token.
                  path: "%PATH(NQ)%"
                  response_code: "%RESPONSE_CODE%"
                  response_code_details: "%RESPONSE_CODE_DETAILS%"
                  duration: "%DURATION%"
                  bytes_received: "%BYTES_RECEIVED%"
                  bytes_sent: "%BYTES_SENT%"
                  rule: "%FILTER_STATE(wasm.tidegate.rule:PLAIN)%"
                  limit: "%FILTER_STATE(wasm.tidegate.limit:PLAIN)%"
                  key: "%FILTER_STATE(wasm.tidegate.key:PLAIN)%"
                  outcome: "%FILTER_STATE(wasm.tidegate.outcome:PLAIN)%"
                  delay: "%FILTER_STATE(wasm.tidegate.delay:PLAIN)%"
                  cost: "%FILTER_STATE(wasm.tidegate.cost:PLAIN)%"
          route_config:
            # They describe the plain hop to this proxy, and an upstream might answer `http` with a redirect.
            request_headers_to_remove: [x-forwarded-proto, x-envoy-external-address]
            virtual_hosts:
            - name: github
              domains: [api.github.com]
              routes:
              - match: {prefix: /}
                route: {cluster: github, timeout: 300s}
            - name: gitlab
              domains: [gitlab.com]
              routes:
              - match: {prefix: /}
                route: {cluster: gitlab, timeout: 300s}
            - name: azure-devops
              domains: [dev.azure.com]
              routes:
              - match: {prefix: /}
                route: {cluster: azure-devops, timeout: 300s}
          http_filters:
          # For `jwt:` sources, jwt_authn goes here, with `payload_in_metadata: jwt_payload`. --jwks adds it.
          - name: tidegate
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                name: tidegate
                # Should the VM ever trap, the worker starts a new one.
                failure_policy: FAIL_RELOAD
                vm_config:
                  vm_id: tidegate
                  runtime: envoy.wasm.runtime.v8
                  code:
                    local:
                      filename: dist/tidegate.wasm
                configuration:
                  "@type": type.googleapis.com/google.protobuf.Struct
                  value:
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
          # A client would follow an https:// redirect or next page past this proxy, so those to our hosts become http://.
          - name: envoy.filters.http.lua
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
              default_source_code:
                inline_string: |
                  local plain = {
                    ["api.github.com:443"] = "http://api.github.com",
                    ["gitlab.com:443"] = "http://gitlab.com",
                    ["dev.azure.com:443"] = "http://dev.azure.com",
                  }
                  local function keep(before, scheme, authority)
                    local server = authority:lower() .. (authority:find(":%d+$") and "" or ":443")
                    return scheme:lower() == "https" and plain[server] and before .. plain[server]
                  end
                  local url = "(%a+)://([^/?#>]+)"
                  local whole = "^(%s*)" .. url
                  local patterns = {
                    link = "(<)" .. url, location = whole, ["content-location"] = whole,
                    ["operation-location"] = whole, ["azure-asyncoperation"] = whole,
                  }
                  function envoy_on_response(response)
                    local headers = response:headers()
                    for name, pattern in pairs(patterns) do
                      local value = headers:get(name)
                      if value then headers:replace(name, (value:gsub(pattern, keep))) end
                    end
                  end
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
              suppress_envoy_headers: true

  clusters:
  - name: github
    type: LOGICAL_DNS
    dns_lookup_family: V4_PREFERRED
    connect_timeout: 5s
    per_connection_buffer_limit_bytes: 32768
    # Up to max_waiting requests can come due together. Past Envoy's default of 1,024 they would get 503.
    circuit_breakers:
      thresholds: [{max_pending_requests: 16384, max_requests: 16384}]
    load_assignment:
      cluster_name: github
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address: {address: api.github.com, port_value: 443}
    transport_socket:
      name: envoy.transport_sockets.tls
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
        sni: api.github.com
        common_tls_context:
          tls_params: {tls_maximum_protocol_version: TLSv1_3}
          # Envoy checks no certificate without the first of these, and no name without the second.
          validation_context:
            trusted_ca: {filename: /etc/ssl/certs/ca-certificates.crt}
            match_typed_subject_alt_names: [{san_type: DNS, matcher: {exact: api.github.com}}]
  - name: gitlab
    type: LOGICAL_DNS
    dns_lookup_family: V4_PREFERRED
    connect_timeout: 5s
    per_connection_buffer_limit_bytes: 32768
    # Up to max_waiting requests can come due together. Past Envoy's default of 1,024 they would get 503.
    circuit_breakers:
      thresholds: [{max_pending_requests: 16384, max_requests: 16384}]
    load_assignment:
      cluster_name: gitlab
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address: {address: gitlab.com, port_value: 443}
    transport_socket:
      name: envoy.transport_sockets.tls
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
        sni: gitlab.com
        common_tls_context:
          tls_params: {tls_maximum_protocol_version: TLSv1_3}
          # Envoy checks no certificate without the first of these, and no name without the second.
          validation_context:
            trusted_ca: {filename: /etc/ssl/certs/ca-certificates.crt}
            match_typed_subject_alt_names: [{san_type: DNS, matcher: {exact: gitlab.com}}]
  - name: azure-devops
    type: LOGICAL_DNS
    dns_lookup_family: V4_PREFERRED
    connect_timeout: 5s
    per_connection_buffer_limit_bytes: 32768
    # Up to max_waiting requests can come due together. Past Envoy's default of 1,024 they would get 503.
    circuit_breakers:
      thresholds: [{max_pending_requests: 16384, max_requests: 16384}]
    load_assignment:
      cluster_name: azure-devops
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address: {address: dev.azure.com, port_value: 443}
    transport_socket:
      name: envoy.transport_sockets.tls
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
        sni: dev.azure.com
        common_tls_context:
          tls_params: {tls_maximum_protocol_version: TLSv1_3}
          # Envoy checks no certificate without the first of these, and no name without the second.
          validation_context:
            trusted_ca: {filename: /etc/ssl/certs/ca-certificates.crt}
            match_typed_subject_alt_names: [{san_type: DNS, matcher: {exact: dev.azure.com}}]
