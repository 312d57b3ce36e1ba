"""`make dist` and `make install`: what they write throttles in Envoy, away from the checkout."""

import hashlib
import io
import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness import LIBRARY, POLICIES, ROOT, Upstream
from harness.cli import rendered, tidegate

pytestmark = pytest.mark.own_runtime

# The tests that run beside these are using the built files, so nothing may be rebuilt.
MAKE = ["make", "--silent", "--no-print-directory", "--old-file", "build"]


def make_dist():
    """The paths of the tarball and the images, with their digests."""
    lines = subprocess.check_output([*MAKE, "dist"], cwd=ROOT, text=True).splitlines()
    return {ROOT / line.split()[1]: line.split()[0] for line in lines}


@pytest.fixture(scope="module")
def packages():
    return make_dist()


@pytest.fixture
def upstream():
    upstream = Upstream()
    yield upstream
    upstream.stop()


def assert_throttles(directory, policy, upstream, module, *arguments, **options):
    with rendered(directory, policy, upstream, *arguments, **options) as envoy:
        assert envoy.repeat(6) == [200] * 5 + [429]
    config = (directory / "envoy.yaml").read_text()
    assert str(module.resolve()) in config
    assert str(ROOT) not in config


def assert_both_throttle(directory, upstream, folder, command):
    policy = folder / "policies/per-client.yaml"
    for runtime, name in [("wasm", "tidegate.wasm"), ("native", LIBRARY.name)]:
        assert_throttles(directory, policy, upstream, folder / name, "--runtime", runtime, command=command)


def assert_writes(command, module, directory):
    tidegate("module", "--output", directory / "written.wasm", command=command)
    assert (directory / "written.wasm").read_bytes() == module.read_bytes()


def test_packing_twice_gives_the_same_bytes(packages):
    assert make_dist() == packages
    assert {file: hashlib.sha256(file.read_bytes()).hexdigest() for file in packages} == packages


def test_the_tarball_throttles_where_it_is_unpacked(packages, tmp_path, upstream):
    subprocess.run(["tar", "-xzf", next(iter(packages)), "-C", tmp_path], check=True)
    [folder] = tmp_path.iterdir()
    digest, name = (folder / "tidegate.wasm.sha256").read_text().split()
    assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == digest
    assert (folder / "policy.schema.json").read_text() == (ROOT / "envoy/policy.schema.json").read_text()
    assert {file.name for file in (folder / "policies").iterdir()} == {f.name for f in POLICIES.iterdir()}
    assert_writes(folder / "tidegate", folder / name, tmp_path)
    assert_both_throttle(tmp_path, upstream, folder, folder / "tidegate")


@pytest.mark.parametrize(
    ("index", "runtime", "name"), [(1, "wasm", "plugin.wasm"), (2, "native", LIBRARY.name)]
)
def test_an_image_holds_only_its_module_which_throttles(packages, tmp_path, upstream, index, runtime, name):
    with tarfile.open([*packages][index]) as image:

        def blob(descriptor):
            content = image.extractfile(f"blobs/{descriptor['digest'].replace(':', '/')}").read()
            assert descriptor["digest"] == f"sha256:{hashlib.sha256(content).hexdigest()}"
            assert descriptor["size"] == len(content)
            return content

        [manifest] = json.load(image.extractfile("index.json"))["manifests"]
        [layer] = json.loads(blob(manifest))["layers"]
        assert layer["mediaType"] == "application/vnd.oci.image.layer.v1.tar+gzip"
        with tarfile.open(fileobj=io.BytesIO(blob(layer)), mode="r:gz") as files:
            assert files.getnames() == [name]
            module = tmp_path / name
            module.write_bytes(files.extractfile(name).read())
    options = ["--module", module.resolve(), "--runtime", runtime]
    assert_throttles(tmp_path, POLICIES / "per-client.yaml", upstream, module, *options)


def test_an_installed_command_finds_the_installed_module(tmp_path, upstream):
    subprocess.run([*MAKE, "install", f"DESTDIR={tmp_path}", "PREFIX=/my tools"], cwd=ROOT, check=True)
    prefix = Path(tmp_path, "my tools")
    share = prefix / "share/tidegate"
    assert (share / "policy.schema.json").exists()
    assert_writes(prefix / "bin/tidegate", share / "tidegate.wasm", tmp_path)
    assert_both_throttle(tmp_path, upstream, share, prefix / "bin/tidegate")
