#!/usr/bin/env bash
# rustdoc, writing JSON. Only rustdoc may see the variable: given to cargo, it would rebuild every
# dependency whose build script watches it.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@" -Z unstable-options --output-format json
