"""Packs what `make build` wrote as a tarball and as OCI images. The same input gives the same bytes."""

import argparse
import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def tar(files: dict[str, bytes], executable: str = "") -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755 if name == executable else 0o644
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def tarball(folder: str, module: bytes, library: bytes, command: bytes) -> bytes:
    files = {
        "tidegate": command,
        "tidegate.wasm": module,
        "tidegate.wasm.sha256": f"{sha256(module)}  tidegate.wasm\n".encode(),
        "libtidegate.so": library,
        "policy.schema.json": (ROOT / "envoy/policy.schema.json").read_bytes(),
        "LICENSE": (ROOT / "LICENSE").read_bytes(),
    }
    for policy in sorted((ROOT / "envoy/policies").glob("*.yaml")):
        files[f"policies/{policy.name}"] = policy.read_bytes()
    inside = {f"{folder}/{name}": content for name, content in files.items()}
    return gzip.compress(tar(inside, executable=f"{folder}/tidegate"), mtime=0)


def image(name: str, module: bytes, version: str, architecture: str) -> bytes:
    """An OCI layout with one layer, which holds one file. `manifest.json` lets Docker load it too."""
    files: dict[str, bytes] = {}

    def path(content: bytes) -> str:
        return f"blobs/sha256/{sha256(content)}"

    def blob(kind: str, content: bytes) -> dict[str, object]:
        files[path(content)] = content
        media_type = f"application/vnd.oci.image.{kind}"
        return {"mediaType": media_type, "digest": f"sha256:{sha256(content)}", "size": len(content)}

    plain = tar({name: module})
    layer = gzip.compress(plain, mtime=0)
    layers = {"type": "layers", "diff_ids": [f"sha256:{sha256(plain)}"]}
    settings = {"architecture": architecture, "os": "linux", "config": {}, "rootfs": layers}
    config = json.dumps(settings).encode()
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": blob("config.v1+json", config),
        "layers": [blob("layer.v1.tar+gzip", layer)],
    }
    entry = blob("manifest.v1+json", json.dumps(manifest).encode())
    entry["annotations"] = {"org.opencontainers.image.ref.name": version}
    indexes = {
        "oci-layout": {"imageLayoutVersion": "1.0.0"},
        "index.json": {"schemaVersion": 2, "manifests": [entry]},
        "manifest.json": [
            {"Config": path(config), "RepoTags": [f"tidegate:{version}"], "Layers": [path(layer)]}
        ],
    }
    return tar(files | {name: json.dumps(index).encode() for name, index in indexes.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write to")
    out = parser.parse_args().out

    command, module = ROOT / "dist/tidegate", (ROOT / "dist/tidegate.wasm").read_bytes()
    library = (ROOT / "dist/libtidegate.so").read_bytes()
    version = subprocess.check_output([command, "--version"], text=True).split()[-1]
    folder = f"tidegate-{version}-{platform.system().lower()}-{platform.machine()}"
    packages = {
        f"{folder}.tar.gz": tarball(folder, module, library, command.read_bytes()),
        # An image must name a platform, though the wasm module is the same on all of them.
        f"tidegate-{version}-oci.tar": image("plugin.wasm", module, version, "amd64"),
    }
    if platform.system() == "Linux":
        architecture = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
        native = image("libtidegate.so", library, f"{version}-native", architecture)
        packages[f"tidegate-{version}-native-{architecture}.tar"] = native
    for name, content in packages.items():
        (out / name).write_bytes(content)
        print(f"{sha256(content)}  {out / name}")


if __name__ == "__main__":
    main()
