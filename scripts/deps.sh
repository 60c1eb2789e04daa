#!/usr/bin/env bash
# Installs whatever a task needs and this Debian or Ubuntu machine lacks, saying so first.
# Usage: deps.sh demo|test|lint|bench|hot-code|dist|shipped|vm
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

# PROGRAM:PACKAGE. A program that is already there, from wherever, is left alone.
needs=(cc:gcc /usr/include/stdio.h:libc6-dev nats-server:nats-server)
podman=(podman:podman runc:runc catatonit:catatonit iptables:iptables
    /usr/lib/podman/netavark:netavark /usr/lib/podman/aardvark-dns:aardvark-dns
    /usr/share/doc/busybox-static/copyright:busybox-static)
ssh=(ssh:openssh-client sshd:openssh-server)
case ${1:-} in
demo) needs+=("${podman[@]}" newuidmap:uidmap slirp4netns:slirp4netns) ;;
test) needs+=("${podman[@]}" promtool:prometheus faketime:faketime unshare:util-linux
    curl:curl "${ssh[@]}" tinyproxy:tinyproxy-bin openssl:openssl
    docker-registry:docker-registry htpasswd:apache2-utils jq:jq ss:iproute2
    dnsmasq:dnsmasq-base nft:nftables mkfs.ext4:e2fsprogs pgrep:procps setfattr:attr
    haproxy:haproxy systemd-analyze:systemd chromium:chromium chromedriver:chromium-driver) ;;
dist) needs=(cc:gcc /usr/include/stdio.h:libc6-dev patch:patch xz:xz-utils dpkg-deb:dpkg newuidmap:uidmap podman:podman runc:runc
    /usr/share/doc/python3-venv:python3-venv /usr/share/ca-certificates/mozilla:ca-certificates) ;;
shipped) needs+=(qemu-arm:qemu-user debootstrap:debootstrap systemd-nspawn:systemd-container lintian:lintian
    readelf:binutils ip:iproute2 pgrep:procps) ;;
vm) needs+=(debootstrap:debootstrap) ;;
hot-code) needs+=(valgrind:valgrind) ;;
lint) needs+=(shellcheck:shellcheck) ;;
bench) needs+=("${podman[@]}" prometheus-node-exporter:prometheus-node-exporter ss:iproute2
    "${ssh[@]}" haproxy:haproxy chromium:chromium chromedriver:chromium-driver
    iperf3:iperf3 wrk:wrk nginx:nginx openssl:openssl /usr/bin/time:time
    docker-registry:docker-registry /usr/share/doc/python3-venv:python3-venv) ;;
*)
    echo "usage: $0 demo|test|lint|bench|hot-code|dist|shipped|vm" >&2
    exit 2
    ;;
esac

missing=()
for need in "${needs[@]}"; do
    program=${need%:*}
    [[ -e $program && $program == /* ]] || command -v "$program" >/dev/null || missing+=("${need#*:}")
done
((${#missing[@]})) || exit 0

if ! command -v apt-get >/dev/null; then
    echo "Please install: ${missing[*]}" >&2
    exit 1
fi
echo "Installing with apt-get: ${missing[*]}"
as_root=()
((EUID == 0)) || as_root=(sudo)

# These packages enable servers that listen on every interface. Only their programs are wanted.
services=()
for package in "${missing[@]}"; do
    case $package in
    nats-server | prometheus* | docker-registry | haproxy | nginx) services+=("$package") ;;
    openssh-server) services+=(ssh) ;;
    esac
done

"${as_root[@]}" apt-get update -qq || echo "Some package lists did not update; trying with the rest."
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
if ((${#services[@]})) && [[ -d /run/systemd/system ]]; then
    echo "Turning off the services that came with them: ${services[*]}"
    "${as_root[@]}" systemctl disable --now "${services[@]}"
fi
