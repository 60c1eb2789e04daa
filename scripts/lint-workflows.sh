#!/usr/bin/env bash
# Runs actionlint, which Debian doesn't have, from conda-forge unless it is installed.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/target/tools/actionlint
PATH=$PATH:$tools/bin
command -v actionlint >/dev/null || micromamba create -y -q -p "$tools" -c conda-forge actionlint
actionlint
