#!/usr/bin/env bash
# Makes an OCI archive for each program, with its image for amd64 and arm64, from the binaries
# that cross/build.sh left. Nothing runs in the build, so it needs no emulation.
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022
dist=$(realpath -m "${DIST:-target/dist}")
version=${VERSION:-$(cargo pkgid | sed 's/.*[#@]//')}
work=$(mktemp -d)
# podman leaves folders there that their owner can't write to.
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
podman() { command podman --root "$work/root" --runroot "$work/run" --storage-driver vfs --log-level error "$@"; }

mkdir -p "$dist" "$work/context/licenses"
# Mozilla's alone: /etc/ssl/certs also has whichever authorities this machine's owner added.
cat /usr/share/ca-certificates/mozilla/*.crt >"$work/context/ca-certificates.crt"
cp LICENSE "$work/context/licenses"
cp /usr/share/doc/ca-certificates/copyright "$work/context/licenses/ca-certificates"
for program in fleet-agent fleetctl; do
    packaging/notices.sh $program >"$work/context/licenses/THIRD-PARTY"
    for arch in amd64 arm64; do
        install -D -t "$work/context/$arch" "target/cross/bin/$arch/$program"
        podman build --quiet --layers=false --platform "linux/$arch" --target $program --manifest $program \
            --label "org.opencontainers.image.title=$program" --label "org.opencontainers.image.version=$version" \
            -f packaging/Containerfile "$work/context" >/dev/null
    done
    podman manifest push --quiet --all $program \
        "oci-archive:$dist/${program}_${version}_image.tar:localhost/$program:$version"
done
(cd "$dist" && sha256sum fleet*_* >SHA256SUMS)
