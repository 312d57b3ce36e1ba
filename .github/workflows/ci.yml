name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      # The runner has Rust, Node, conda, Docker and shellcheck. Ubuntu's own Chromium is a snap, so Chrome stands in.
      - name: Install what the tests need
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends \
            nginx-light prometheus prometheus-alertmanager python3-venv redis-server valgrind
          command -v chromium || sudo ln -s "$(command -v google-chrome)" /usr/local/bin/chromium
          conda create --yes --quiet --prefix "$RUNNER_TEMP/valkey" --override-channels --channel conda-forge valkey-server
          sudo ln -s "$RUNNER_TEMP/valkey/bin/valkey-server" /usr/local/bin/
          rustup toolchain install 1.96.0 --profile minimal --component clippy,rustfmt --target wasm32-unknown-unknown
          rustup default 1.96.0
      - run: make lint
      - run: make test-all
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist/tidegate-*.tar*
          if-no-files-found: error
