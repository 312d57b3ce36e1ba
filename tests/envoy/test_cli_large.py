"""The command on large inputs, with its memory capped at 1 GB."""

import json
import subprocess

import pytest

from harness import bucket
from harness.cli import COMMAND

pytestmark = pytest.mark.own_runtime

CAPPED = ["sh", "-c", 'ulimit -v 1000000 && exec "$@"', "sh", COMMAND]
LEVELS = "".join(f"l{n}: &l{n} [{f'*l{n - 1}, ' * 10}]\n" for n in range(1, 7))


def check(text):
    return subprocess.run([*CAPPED, "check", "-"], input=text, capture_output=True, text=True)


def test_aliases_that_repeat_a_long_string_are_refused_by_size():
    ran = check(f"l0: &l0 {'x' * 2_000}\n{LEVELS}")
    assert (ran.returncode, "larger than 32 MiB" in ran.stderr) == (1, True), ran.stderr


@pytest.mark.parametrize("rest", ["", "kind: WasmPlugin\nspec: {name: tidegate, pluginConfig: *l6}"])
def test_aliases_that_repeat_small_maps_are_refused_by_the_size_of_a_policy(rest):
    ran = check("l0: &l0 {abc: {def: 1}}\n" + LEVELS.replace("*l5, ", "", 7) + rest)
    assert (ran.returncode, "larger than 4 MiB" in ran.stderr) == (1, True), ran.stderr


@pytest.mark.parametrize(
    ("limit", "outcome"),
    [
        (bucket(1, key=["header:user"]), "refused"),
        ({"key": ["header:user"], "bucket": {"capacity": 1, "every": "1s", "max_wait": "1m"}}, "delayed"),
        ({"key": ["header:user"], "concurrency": {"max": 2}}, "admitted"),
    ],
    ids=["limited keys", "waiters", "in flight"],
)
def test_a_second_of_requests_with_long_paths_is_replayed_whole(tmp_path, limit, outcome):
    (tmp_path / "policy.json").write_text(json.dumps({"limits": {"a": limit}}))
    line = b'{"time":1767614400,"method":"GET","duration":9000,"user":%d,"path":"/%s"}\n'
    command = [*CAPPED, "replay", tmp_path / "policy.json", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.writelines(line % (number // 2, b"x" * 58_000) for number in range(20_000))
        report = json.loads(process.communicate()[0])
    assert (report["clean"], report["requests"]) == (True, 20_000)
    assert report[outcome] == (20_000 if outcome == "admitted" else 10_000)
