#!/usr/bin/env bash
# Builds static binaries into target/cross/bin/ARCH.
# Usage: [PROGRAMS=fleet-agent] build.sh [amd64] [arm64] [armv7] [armv6]
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/target/tools out=$PWD/target/cross
declare -A triples=(
    [amd64]=x86_64-unknown-linux-musl [arm64]=aarch64-unknown-linux-musl
    [armv7]=armv7-unknown-linux-musleabihf [armv6]=arm-unknown-linux-musleabihf
)
(($#)) || set -- amd64 arm64 armv7 armv6

get_zig() {
    if ! cmp -s cross/requirements.txt "$tools/zig/requirements.txt"; then
        python3 -m venv "$tools/zig"
        "$tools/zig/bin/pip" install --quiet --disable-pip-version-check -r cross/requirements.txt
        cp cross/requirements.txt "$tools/zig"
    fi
    PATH=$tools/zig/bin:$PATH
}

# A copy of std's source with time64.patch, which 32-bit targets can't do without.
get_std() {
    local rust source
    rust=$(rustc --version | cut -d' ' -f2)
    std=$tools/std-$rust-$(sha256sum cross/time64.patch | cut -c1-8)
    [[ -d $std ]] && return
    source=$(rustc --print sysroot)/lib/rustlib/src/rust/library
    if [[ ! -d $source ]] && ! rustup component add rust-src; then
        source=$(scripts/conda-tool.sh "rust-src-$rust" --no-deps "rust-src=$rust")/lib/rustlib/src/rust/library
    fi
    rm -rf "$std.new"
    cp -rL "$source" "$std.new"
    patch --quiet --fuzz 0 -p1 -d "$std.new" <cross/time64.patch
    mv "$std.new" "$std"
}

# A linker script that puts the functions of hot-code.txt side by side, so that an idle agent needs few
# pages. Its name changes with the list, which makes cargo link again.
get_layout() {
    layout=$tools/hot-code-$(sha256sum cross/hot-code.txt | cut -c1-8).ld
    {
        echo 'SECTIONS { .text.hot : {'
        sed 's/.*/*(.text.& .text.unlikely.&)/' cross/hot-code.txt
        echo '} } INSERT AFTER .text;'
    } >"$layout"
}

for arch; do
    if [[ ! ${triples[$arch]:-} ]]; then
        echo "$arch is none of: ${!triples[*]}" >&2
        exit 2
    fi
done
get_zig
get_std
get_layout

# Std is built here for every target. Without its backtraces, the agent is 240 KB smaller.
flags=(--locked --target-dir "$out/own" "-Zbuild-std=std,panic_abort")
for arch; do flags+=(--target "${triples[$arch]}"); done
export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$std
# Panics abort, so nothing reads unwind tables. Paths in panic messages don't name the builder.
export RUSTFLAGS="-C force-unwind-tables=no --remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=cargo"
RUSTFLAGS+=" -C link-self-contained=no --remap-path-prefix=$std=std"
for program in ${PROGRAMS:-fleet-agent fleetctl}; do
    profile=speed features=(-Zbuild-std-features=) own=
    if [[ $program == fleet-agent ]]; then
        # Std's smaller algorithms save another 40 KB. They are not for fleetctl: with them, the median of
        # 100,000 equal numbers takes minutes.
        profile=release features=(--no-default-features -Zbuild-std-features=optimize_for_size)
        # These names stay the same from one build to the next, but for their ends.
        own=" -Z unstable-options -C symbol-mangling-version=legacy -C link-arg=-Wl,-T,$layout"
    fi
    RUSTFLAGS=$RUSTFLAGS$own cargo-zigbuild zigbuild "${flags[@]}" "${features[@]}" --profile "$profile" --bin "$program"
    for arch; do
        install -D "$out/own/${triples[$arch]}/$profile/$program" "$out/bin/$arch/$program"
    done
done
