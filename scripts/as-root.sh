#!/usr/bin/env bash
# Runs `cargo ARGS`, building as this user but running the result as root: the tests and benchmarks
# mount filesystems and run containers.
set -euo pipefail
if ((EUID != 0)); then
    echo "What cargo builds will run under sudo, to mount filesystems and run containers."
    host=$(rustc --print host-tuple | tr 'a-z-' 'A-Z_')
    export "CARGO_TARGET_${host}_RUNNER=sudo -E"
fi
exec cargo "$@"
