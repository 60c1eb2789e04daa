# What a change must pass.
name: ci

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # `make test-compat` builds the last release.
          fetch-depth: 0
      - name: Take the Rust that Cargo.toml names
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$rust" --profile minimal --component clippy,rustfmt
          rustup default "$rust"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get install -y debian-archive-keyring
      - run: .ci/run
        env:
          DEBIAN_MIRROR: ${{ vars.DEBIAN_MIRROR }}
