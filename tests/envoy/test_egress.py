"""The shipped egress config and policy, against stand-ins with TLS."""

import pytest
import yaml

from harness import POLICIES, Response, wait_until
from harness.config import manager_of
from harness.credentials import Authority
from harness.egress import DEVOPS, GITHUB, GITLAB, SHIPPED
from harness.status import STATUS, read_status

# Too far off to wait for, so that a closed gate shows at once as our 429.
THROTTLE = {"x-reply-status": 429, "x-reply-header-retry-after": 3600}


def test_the_config_holds_the_shipped_policy_and_outlasts_its_longest_wait():
    manager = manager_of(yaml.safe_load(SHIPPED.read_text())["static_resources"]["listeners"][0])
    policy = manager["http_filters"][0]["typed_config"]["config"]["configuration"]["value"]
    assert policy == yaml.safe_load((POLICIES / "egress.yaml").read_text())
    waits = [60 * int(limit["upstream"]["max_wait"].removesuffix("m")) for limit in policy["limits"].values()]
    release_time = 1000 / 50
    assert min(waits) > 15 * 60
    assert float(manager["stream_idle_timeout"].removesuffix("s")) > max(waits) + release_time
    assert not {"request_timeout", "common_http_protocol_options"} & set(manager)


def test_each_tool_is_reached_over_tls_by_its_name_and_no_other_host_is(start_egress):
    envoy = start_egress()
    for host, tool in envoy.tools.items():
        # As a client sends it to a proxy.
        assert envoy.request(f"http://{host}/a?b=c", {"host": host, "authorization": "t"}).status == 200
        [arrival] = tool.arrivals
        assert (arrival.path, dict(arrival.headers)) == ("/a?b=c", {"host": host, "authorization": "t"})
    assert envoy.server_names == [GITHUB, GITLAB, DEVOPS]
    assert envoy.request("/", {"host": "other.localhost"}).status == 404


@pytest.mark.parametrize("fault", ["another name", "another authority"])
def test_a_tool_with_a_wrong_certificate_gets_no_call(start_egress, tmp_path, fault):
    def certify(authority, host):
        if fault == "another name":
            return authority.issue(host, dns="other.localhost")
        return Authority(tmp_path).issue(host, dns=host)

    envoy = start_egress(certify=certify)
    for host, tool in envoy.tools.items():
        assert envoy.request("/", {"host": host}).status == 503
        assert tool.arrivals == []
    failures = envoy.stats("cluster.")
    assert sum(count for name, count in failures.items() if ".ssl.fail_verify_" in name) == 3


def test_each_of_githubs_budgets_and_each_tool_has_its_own_gate(start_egress):
    envoy = start_egress()
    budgets = [(GITHUB, path) for path in ["/user", "/search/issues", "/search/code", "/graphql"]]
    budgets += [(GITLAB, "/api/v4/projects"), (DEVOPS, "/org/_apis/projects")]

    def call(host, path, asked=()):
        return envoy.request(path, {"host": host, "authorization": "one"} | dict(asked)).status

    for closed, budget in enumerate(budgets, 1):
        call(*budget, THROTTLE)
        assert [call(*other) for other in budgets] == [429] * closed + [200] * (len(budgets) - closed)
    assert call(GITHUB, "/rate_limit") == 200
    assert call(f"{GITHUB}:80", "/user") == 429


def test_every_kind_of_gitlab_credential_has_its_own_gate_and_is_never_shown(start_egress):
    envoy = start_egress(policy={"status": STATUS})
    forms = [("", name) for name in ["private-token", "job-token", "authorization"]]
    forms += [(name, "") for name in ["private_token", "job_token", "access_token"]]

    def call(query, header, token, asked=()):
        headers = {"host": GITLAB} | ({header: token} if header else {}) | dict(asked)
        return envoy.request(f"/api/v4/user?{query}={token}" if query else "/api/v4/user", headers).status

    for form in forms:
        call(*form, "glpat-spent", THROTTLE)
        assert [call(*form, "glpat-spent"), call(*form, "glpat-fresh")] == [429, 200]
    status = read_status(envoy)
    assert len(status["gates"]) == len(forms)
    seen = [status, envoy.access_log(3 * len(forms)), envoy.log(), envoy.admin.request("/stats").body]
    assert "glpat" not in str(seen)


def test_a_call_is_deferred_for_the_full_default_reset(start_egress):
    envoy = start_egress(policy={"status": STATUS})
    for host in envoy.tools:
        assert envoy.request("/first", {"host": host, "x-reply-status": 429}).status == 429
    calls = [envoy.start("/second", {"host": host}) for host in envoy.tools]
    wait_until(lambda: [gate["deferred"] for gate in read_status(envoy)["gates"]] == [1, 1, 1], "3 deferred")
    assert not any(call.done() for call in calls)
    assert [tool.paths for tool in envoy.tools.values()] == [["/first"]] * 3


def budget(name, remaining):
    """As GitHub and GitLab report on one, with a reset that is too far off to wait for."""
    prefix, field = ("ratelimit", "name") if name.startswith("throttle") else ("x-ratelimit", "resource")
    fields = {field: name, "remaining": remaining, "reset": 3000}
    return {f"x-reply-header-{prefix}-{field}": value for field, value in fields.items()}


def test_a_small_budget_or_an_endpoints_limit_holds_its_own_path_and_a_general_one_holds_all(start_egress):
    envoy = start_egress()
    sbom, issues = "/repos/o/r/dependency-graph/sbom", "/api/v4/projects/1/issues"
    others = {GITHUB: "/user", GITLAB: "/api/v4/user"}
    cases = [
        (GITHUB, sbom, budget("dependency_sbom", 0) | {"x-reply-status": 403}, 200),
        (GITHUB, sbom, budget("not_invented_yet", 0), 200),
        (GITHUB, sbom, budget("core", 0) | {"x-reply-status": 403}, 429),
        (GITHUB, sbom, budget("dependency_sbom", 90) | THROTTLE, 429),
        (GITLAB, issues, THROTTLE, 200),
        (GITLAB, issues, budget("throttle_authenticated_api", 412) | THROTTLE, 200),
        (GITLAB, issues, budget("throttle_authenticated_api", 0) | THROTTLE, 429),
        (GITLAB, "/api/v4/packages/npm/a", budget("throttle_authenticated_packages_api", 0) | THROTTLE, 200),
        (GITLAB, "/group/project/-/raw/main/file", THROTTLE, 200),
    ]
    for token, (host, path, answer, elsewhere) in enumerate(cases):
        caller = {"host": host, "authorization": token}
        envoy.request(path, caller | answer)
        seen = [envoy.request(each, caller).status for each in (f"{path}?page=2", others[host])]
        assert seen == [429, elsewhere], (path, answer)
    assert sum(n for name, n in envoy.stats("wasmcustom.").items() if "gate_closed" in name) == len(cases)


def test_urls_of_the_tools_in_headers_lead_back_to_the_proxy_and_others_are_left_alone(start_egress):
    envoy = start_egress()

    def seen(name, *values):
        envoy.tools[GITHUB].handler = lambda _: Response(302, [(name, value) for value in values])
        return envoy.request("/", {"host": GITHUB}).headers[name]

    for name in ["location", "content-location", "operation-location", "azure-asyncoperation"]:
        assert (
            seen(name, f"https://{GITHUB}/a?to=https://{GITHUB}/")
            == f"http://{GITHUB}/a?to=https://{GITHUB}/"
        )
    assert seen("location", f"HTTPS://{DEVOPS.upper()}:443") == f"http://{DEVOPS}"
    for url in [
        "/a",
        f"https://{GITHUB}.other.localhost/",
        f"https://{GITHUB}:8443/",
        f"https://{GITHUB}@a/",
    ]:
        assert seen("location", url) == url
    links = [f'<https://{GITLAB}/a?page=2>; rel="next", <https://other.localhost/>', f"<https://{GITLAB}/z>"]
    assert seen("link", *links) == ",".join(links).replace(f"https://{GITLAB}", f"http://{GITLAB}")
