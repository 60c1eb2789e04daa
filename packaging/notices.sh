#!/usr/bin/env bash
# Prints the licences of all that a program's static binary holds, each text once.
# Usage: notices.sh fleet-agent|fleetctl
set -euo pipefail
cd "$(dirname "$0")/.."
features=()
[[ $1 == fleet-agent ]] && features=(--no-default-features)
declare -A seen

show() {
    local sum
    sum=$(sha256sum <"$2")
    if [[ ${seen[$sum]:-} ]]; then
        printf '\n== %s: the same text as %s\n' "$1" "${seen[$sum]}"
    else
        seen[$sum]=$1
        printf '\n== %s\n\n' "$1"
        cat "$2"
    fi
}

echo "$1 holds Rust's standard library (MIT OR Apache-2.0), musl, and the crates below."
show musl target/tools/zig/lib/python3*/site-packages/ziglang/lib/libc/musl/COPYRIGHT
while read -r name version licence; do
    printf '\n== %s %s is under %s\n' "$name" "$version" "$licence"
    for file in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${version#v}"/{LICEN[CS]E,COPYING,NOTICE}*; do
        if [[ -f $file ]]; then show "$name's ${file##*/}" "$file"; fi
    done
done < <(cargo tree --locked "${features[@]}" --target x86_64-unknown-linux-musl --edges normal,no-proc-macro \
    --prefix none --no-dedupe --format '{p} {l}' | grep -v ' (/' | sort -u)
