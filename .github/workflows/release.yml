# A tag such as v1.2.3 builds and tests everything, pushes the images, and drafts a release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # `make test-compat` builds the last release.
          fetch-depth: 0
      - name: Take the Rust that cross/time64.patch is written for
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$rust" --profile minimal --component clippy,rustfmt,rust-src
          rustup default "$rust"
      - name: Check that the tag is the crate's version
        if: github.ref_type == 'tag'
        run: test "$GITHUB_REF_NAME" = "v$(cargo pkgid | sed 's/.*[#@]//')"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get install -y debian-archive-keyring
      - run: .ci/run
        env:
          DEBIAN_MIRROR: ${{ vars.DEBIAN_MIRROR }}
      - name: Build, and run what was built
        run: SOURCE_DATE_EPOCH=$(git log -1 --format=%ct) make test-shipped
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
      - run: sha256sum --check SHA256SUMS
      - name: Push the images, if the repository's variables say where
        if: vars.IMAGE != ''
        env:
          IMAGE: ${{ vars.IMAGE }}
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          skopeo login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          skopeo copy --all "oci-archive:$(echo fleet-agent_*_image.tar)" "docker://$IMAGE:${GITHUB_REF_NAME#v}"
          skopeo copy --all "oci-archive:$(echo fleetctl_*_image.tar)" "docker://${IMAGE%/*}/fleetctl:${GITHUB_REF_NAME#v}"
      - name: Draft the release
        run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag --generate-notes ./*
