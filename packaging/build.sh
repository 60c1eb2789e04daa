#!/usr/bin/env bash
# Makes the packages, tarballs and checksums from the binaries that cross/build.sh left.
# Usage: [DIST=target/dist] [VERSION=...] [PROGRAMS=fleet-agent] build.sh [amd64] [arm64] [armv7] [armv6]
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022
(($#)) || set -- amd64 arm64 armv7 armv6
dist=${DIST:-target/dist}
version=${VERSION:-$(cargo pkgid | sed 's/.*[#@]//')}
maintainer="${DEBFULLNAME:-The fleet-agent authors} <${DEBEMAIL:-maintainers@fleet-agent.invalid}>"
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$dist"
rm -f "$dist"/{fleet-agent,fleetctl}_*

# All that a program installs under /usr or /usr/local, but for the binary.
lay_out() {
    local program=$1 tree=$2 service=fleet-hub
    local doc=$tree/share/doc/$program
    cargo run --locked --quiet --example manual -- "$program" "$tree/share"
    if [[ $program == fleet-agent ]]; then
        service=fleet-agent
        install -Dm644 -t "$tree/lib/systemd/user" systemd/user/fleet-agent.service
        install -Dm644 -t "$doc/examples" packaging/config.toml
    else
        install -Dm644 -t "$doc/examples" packaging/prometheus-alerts.yml
    fi
    install -Dm644 -t "$tree/lib/systemd/system" "systemd/$service"*
    install -Dm644 -t "$tree/lib/sysusers.d" "systemd/sysusers.d/$service.conf"
    install -Dm644 -t "$tree/lib/tmpfiles.d" "systemd/tmpfiles.d/$service.conf"
    install -Dm644 -t "$doc/docs" docs/*.md docs/*.png
    install -m644 README.md "$doc"
    packaging/notices.sh "$program" >"$doc/THIRD-PARTY"
    gzip -9n "$doc/THIRD-PARTY" "$tree"/share/man/man1/*
}

tarball() {
    local program=$1 arch=$2
    local name=${program}_${version}_$arch
    cp -r "$work/$program" "$work/$name"
    install -D -t "$work/$name/bin" "target/cross/bin/$arch/$program"
    install -m644 LICENSE "$work/$name"
    install packaging/install.sh "$work/$name"
    # Only Debian's zsh looks in vendor-completions.
    mv "$work/$name/share/zsh/"{vendor-completions,site-functions}
    tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -c "$name" |
        gzip -9n >"$dist/$name.tar.gz"
}

deb() {
    local program=$1 arch=$2 debian_arch=$3
    local root=$work/deb-$program-$arch
    local doc=$root/usr/share/doc/$program
    mkdir -p "$root"
    cp -r "$work/$program" "$root/usr"
    install -D -t "$root/usr/bin" "target/cross/bin/$arch/$program"
    install -m644 packaging/deb/copyright "$doc"
    printf '%s (%s) stable; urgency=medium\n\n  * Release %s.\n\n -- %s  %s\n' "$program" "${version//-/\~}" "$version" \
        "$maintainer" "$(date -uRd "@$SOURCE_DATE_EPOCH")" | gzip -9n >"$doc/changelog.gz"
    install -Dm644 /dev/stdin "$root/usr/share/lintian/overrides/$program" <<EOF
# On purpose: one binary runs on every release, and on ARMv6, which Debian's armhf libraries don't.
$program: statically-linked-binary
EOF
    local sums size
    sums=$(cd "$root" && find usr -type f | sort | xargs md5sum) size=$(du -sk --apparent-size "$root" | cut -f1)
    cp -r "packaging/deb/$program" "$root/DEBIAN"
    echo "$sums" >"$root/DEBIAN/md5sums"
    # To dpkg, 1.0.0-rc.1 would come after 1.0.0, and 1.0.0~rc.1 comes before.
    cat - "packaging/deb/$program/control" >"$root/DEBIAN/control" <<EOF
Package: $program
Version: ${version//-/\~}
Architecture: $debian_arch
Maintainer: $maintainer
Installed-Size: $size
EOF
    dpkg-deb --root-owner-group -Zxz --build "$root" "$dist/${program}_${version}_$debian_arch.deb" >/dev/null
}

for program in ${PROGRAMS:-fleet-agent fleetctl}; do
    lay_out "$program" "$work/$program"
    for arch; do
        binary=target/cross/bin/$arch/$program
        if [[ $program == fleet-agent ]] && (($(stat -c %s "$binary") > 5000000)); then
            echo "$binary is over 5 MB." >&2
            exit 1
        fi
        install "$binary" "$dist/${program}_${version}_$arch"
        tarball "$program" "$arch"
        case $arch in
        amd64 | arm64) deb "$program" "$arch" "$arch" ;;
        # Raspberry Pi OS calls itself armhf on a Pi Zero too.
        armv6) deb "$program" "$arch" armhf ;;
        esac
    done
done
(cd "$dist" && sha256sum fleet*_* >SHA256SUMS)
