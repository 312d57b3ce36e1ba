"""The tools' own clients, unchanged, through the shipped egress config. `-rP` shows the refusals."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import gitlab
import pytest
from github import Auth, Github
from msrest.authentication import BasicAuthentication

from harness import Response
from harness.egress import DEVOPS, GITHUB, GITLAB, GitHubQuota, GitLabQuota

CALLERS, PAGES, QUOTA, WINDOW = 8, 10, 20, 2


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A client that went round the proxy fails here, before it has looked a name up."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host == "127.0.0.1", f"the client went round the proxy, to {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name in ["no_proxy", "NO_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]:
        monkeypatch.delenv(name, raising=False)


def pages(arrival):
    """One item a page, with an https link to the next, as both tools give."""
    url = urlsplit(arrival.path)
    page = int(parse_qs(url.query).get("page", [1])[0])
    link = f'<https://{arrival.headers["host"]}{url.path}?page={page + 1}>; rel="next"'
    headers = {"content-type": "application/json"} | ({"link": link} if page < PAGES else {})
    return Response(200, headers, json.dumps([{"id": page}]))


def github_job(_):
    client = Github(base_url=f"http://{GITHUB}", auth=Auth.Token("token"), seconds_between_requests=0)
    return [repository.id for repository in client.get_user().get_repos()]


def gitlab_job(_):
    client = gitlab.Gitlab(f"http://{GITLAB}", private_token="token")
    return [project.id for project in client.projects.list(get_all=True)]


@pytest.mark.parametrize(
    ("host", "kind", "job"),
    [(GITHUB, GitHubQuota, github_job), (GITLAB, GitLabQuota, gitlab_job)],
    ids=["PyGithub", "python-gitlab"],
)
def test_a_job_larger_than_the_quota_finishes_with_fewer_refusals(start_egress, monkeypatch, host, kind, job):
    def refusals(envoy):
        monkeypatch.setenv("http_proxy", envoy.url)
        quota = envoy.tools[host].handler = kind(QUOTA, WINDOW, pages)
        with ThreadPoolExecutor(CALLERS) as pool:
            assert list(pool.map(job, range(CALLERS))) == [list(range(1, PAGES + 1))] * CALLERS
        assert len(quota.served) == CALLERS * PAGES
        return len(quota.refused)

    without, with_gate = refusals(start_egress(policy=None)), refusals(start_egress())
    print(f"\n{job.__name__}: {without} refusals without the gate, {with_gate} with it")
    assert with_gate < without


def as_json(value, headers=()):
    return Response(200, {"content-type": "application/json"} | dict(headers), json.dumps(value))


def waited(tool):
    """Whether the last call came a second late. No client waits by itself after a 200 or a redirect."""
    return tool.arrivals[-1].at - tool.arrivals[-2].at > 0.98


def test_a_redirect_to_a_renamed_project_waits_at_the_gate(start_egress, monkeypatch):
    envoy = start_egress()
    monkeypatch.setenv("http_proxy", envoy.url)

    def renamed(arrival):
        if not arrival.path.endswith("old"):
            return as_json({"id": 7})
        location = f"https://{arrival.headers['host']}{arrival.path.replace('old', 'new')}"
        return Response(301, {"location": location, "ratelimit-remaining": 0, "ratelimit-reset": 1})

    envoy.tools[GITHUB].handler = envoy.tools[GITLAB].handler = renamed
    assert Github(base_url=f"http://{GITHUB}", auth=Auth.Token("token")).get_repo("o/old").id == 7
    assert gitlab.Gitlab(f"http://{GITLAB}", private_token="token").projects.get("o/old").id == 7
    assert waited(envoy.tools[GITHUB])
    assert waited(envoy.tools[GITLAB])
    assert envoy.tools[GITHUB].arrivals[-1].headers["authorization"] == "token token"


def test_a_devops_client_stays_behind_the_gate_if_it_is_made_without_a_connection(
    start_egress, monkeypatch, tmp_path
):
    # Importing the client makes its cache, by default in the user's home.
    monkeypatch.setenv("AZURE_DEVOPS_CACHE_DIR", str(tmp_path))
    from azure.devops.connection import Connection
    from azure.devops.v7_1.core import CoreClient

    envoy = start_egress()
    monkeypatch.setenv("http_proxy", envoy.url)
    versions = {"resourceVersion": 4, "minVersion": "1.0", "maxVersion": "7.1", "releasedVersion": "7.0"}
    routes = [
        {"id": uuid, "area": "core", "resourceName": name, "routeTemplate": "_apis/{resource}"} | versions
        for name, uuid in [
            ("projects", "603fe2ac-9723-48b9-88ad-09305aa6c6e1"),
            ("areas", "e81700f7-3be2-46de-8624-2eb35882fcaa"),
        ]
    ]
    areas = [{"id": CoreClient.resource_area_identifier, "locationUrl": f"https://{DEVOPS}/org/"}]

    def organisation(arrival):
        if arrival.path.endswith("projects"):
            return as_json(
                {"value": [{"name": "Tides"}]}, {"retry-after": 1, "x-ratelimit-resource": "ATCPU"}
            )
        return as_json({"value": routes if arrival.method == "OPTIONS" else areas})

    envoy.tools[DEVOPS].handler = organisation
    url, credentials = f"http://{DEVOPS}/org", BasicAuthentication("", "token")
    assert Connection(url, credentials).clients_v7_1.get_core_client().config.base_url.startswith("https://")
    client = CoreClient(url, credentials)
    assert [client.get_projects()[0].name for _ in range(2)] == ["Tides"] * 2
    assert waited(envoy.tools[DEVOPS])
