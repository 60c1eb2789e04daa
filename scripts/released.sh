#!/usr/bin/env bash
# Puts the last release's source, or that and its programs, in target/compat for tests/compat.
# `bench` builds its fleetctl and its load generator for speed.
# Usage: released.sh source|programs|bench
set -euo pipefail
cd "$(dirname "$0")/.."
commit=e199599
target=$PWD/target
folder=$target/compat

if [[ $(cat "$folder/commit" 2>/dev/null) != "$commit" ]]; then
    if ! git cat-file -e "$commit^{commit}"; then
        echo "This clone lacks the released commit $commit. Run: git fetch --unshallow" >&2
        exit 1
    fi
    rm -rf "$folder"
    mkdir -p "$folder/source"
    git archive "$commit" | tar -x -C "$folder/source"
    echo "$commit" >"$folder/commit"
fi
[[ $1 != source ]] || exit 0

# The build folder is the work tree's, for the dependencies that are compiled already, and only the
# programs go elsewhere. Asking for an example gives the dependencies the features that tests give them.
cd "$folder/source"
export CARGO_BUILD_BUILD_DIR=$target
if [[ $1 == bench ]]; then
    exec cargo build --locked --target-dir "$folder" --profile speed --bin fleetctl --example load
fi
cargo build --locked --target-dir "$folder" --bins --example manual \
    --config profile.dev.package.curve25519-dalek.opt-level=2 \
    --config profile.dev.package.fleet-agent.debug=false \
    --config profile.dev.package.fleet-agent.incremental=false
