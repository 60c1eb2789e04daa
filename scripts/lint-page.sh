#!/usr/bin/env bash
# Checks the format, style and types of the hub's page, and the format and style of the tests' provider. With --write, it mends the format.
set -euo pipefail
cd "$(dirname "$0")/.."
CONDA_PREFIX=$(scripts/conda-tool.sh web 'biome=2.4' typescript)
export CONDA_PREFIX PATH=$CONDA_PREFIX/bin:$PATH
biome check --error-on-warnings --config-path src/hub/web "$@" tests/fixtures/oidc-provider.mjs
cd src/hub/web
biome check --error-on-warnings "$@" assets
tsc --allowJs --checkJs --strict --noEmit --target es2022 --module es2022 --lib es2023,dom,dom.iterable assets/app.js
