#!/usr/bin/env bash
# Builds the native module. Usage: build-native.sh OUT [PROFILE [FEATURES]]
set -euo pipefail

out=$1
profile=${2:-native}
root=$(cd "$(dirname "$0")/.." && pwd)
folder=${CARGO_TARGET_DIR:-$root/target}

# Envoy unloads a module with its last config. The counts must outlive that, so the library is marked to stay.
case $(uname) in
  Darwin) suffix=dylib flags=() ;;
  *) suffix=so flags=(-C 'link-arg=-Wl,-z,nodelete') ;;
esac

cargo rustc --manifest-path "$root/Cargo.toml" --target-dir "$folder" --locked --package tidegate --lib \
  --profile "$profile" --features "native${3:+,$3}" --crate-type cdylib -- ${flags[@]+"${flags[@]}"}

mkdir -p "$(dirname "$out")"
# A new file, since to write over one that a running Envoy has loaded would crash it.
install -m 755 "$folder/${profile/#dev/debug}/libtidegate.$suffix" "$out"
