#!/usr/bin/env bash
# Makes the Debian system that tests/shipped boots, from the mirror that apt uses.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/target/tools/rootfs
cmp -s "$0" "$root/made-by" && exit 0
((EUID == 0)) || exec sudo "$0"

# shellcheck disable=SC2016 # apt's own placeholder
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
echo "Making a Debian 12 system in $root."
rm -rf --one-file-system "$root"
mkdir -p "$root"
debootstrap --variant=minbase --include=ca-certificates bookworm "$root" ${mirror:+"$mirror"} >/dev/null

# apt inside needs whatever lets this machine's apt reach the mirror.
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs"
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"
chroot "$root" sh -ec '
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends systemd systemd-sysv dbus dbus-user-session libpam-systemd \
        openssh-server sudo cloud-init curl procps podman runc catatonit netavark aardvark-dns iptables uidmap adduser strace
    cd /root && apt-get download -qq podman nats-server
    apt-get clean
    systemctl disable podman.socket podman.service podman-restart.service podman-auto-update.timer podman-auto-update.service
' >/dev/null 2>&1
rm "$root/usr/sbin/policy-rc.d"
# cloud-init stays off unless a test turns it on, and then looks only at a folder.
touch "$root/etc/cloud/cloud-init.disabled"
printf 'datasource_list: [NoCloud]\nnetwork: {config: disabled}\n' >"$root/etc/cloud/cloud.cfg.d/99-test.cfg"
cp "$0" "$root/made-by"
