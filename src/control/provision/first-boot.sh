#!/bin/sh
# Fetches and installs this machine's fleet-agent package. systemd runs it until it succeeds.
set -eu
case $(uname -m)/$(getconf LONG_BIT) in
x86_64/64) tarballs=amd64.tar.gz ;;
aarch64/64) tarballs=arm64.tar.gz ;;
aarch64/* | armv[78]l/*) tarballs="armv7.tar.gz armv6.tar.gz" ;;
armv6l/*) tarballs=armv6.tar.gz ;;
*) tarballs= ;;
esac
line=
for kind in "$(dpkg --print-architecture 2>/dev/null || true).deb" $tarballs; do
    line=$(grep "_$kind\$" SHA256SUMS) && break
done
file=${line##* }
: "${file:?no package suits this machine}"

if [ ! -e installed ]; then
    if command -v curl >/dev/null; then
        echo "url = \"$(cat url)/$file\"" | curl -fsSL --speed-time 60 --speed-limit 1 -o "$file" -K -
    else
        echo "$(cat url)/$file" | wget -nv -T 60 -O "$file" -i -
    fi
    echo "$line" | sha256sum -c
    case $file in
    *.deb) dpkg --install "$file" ;;
    *)
        tar -xzf "$file"
        sh "${file%.tar.gz}/install.sh"
        ;;
    esac
    sync
    touch installed
fi
# A system whose repositories answer, but have no podman, is not asked again.
if [ -e with-podman ] && ! command -v podman >/dev/null; then
    if command -v apt-get >/dev/null; then
        apt-get -qq -o APT::Update::Error-Mode=any update
        ! apt-cache show podman >/dev/null 2>&1 || DEBIAN_FRONTEND=noninteractive apt-get -qq -y install podman
    elif command -v dnf >/dev/null; then
        dnf -q makecache
        ! dnf -q info podman >/dev/null 2>&1 || dnf -q -y install podman
        systemctl restart fleet-agent.service
    fi
fi
sync
systemctl disable fleet-agent-first-boot.service
rm -r "$PWD" /etc/systemd/system/fleet-agent-first-boot.service
