#!/bin/sh
# Installs this folder's program into /usr/local, or upgrades it. With --remove, takes it out again,
# and leaves its config, its state and any containers.
set -eu
cd "$(dirname "$0")"
prefix=/usr/local
program=$(ls bin)
service=fleet-hub
[ "$program" = fleetctl ] || service=fleet-agent

if [ "$#" -gt 1 ] || [ "${1:---remove}" != --remove ]; then
    echo "usage: $0 [--remove]" >&2
    exit 2
elif [ "$(id -u)" != 0 ]; then
    echo "Run this as root." >&2
    exit 1
fi
files() { find bin lib share -type f; }
booted() { [ -d /run/systemd/system ]; }

if [ "$#" = 1 ]; then
    if booted && [ -e "$prefix/lib/systemd/system/$service.service" ]; then
        systemctl disable --quiet "$service.service"
        for unit in lib/systemd/system/*; do systemctl stop "${unit##*/}"; done
    fi
    files | while read -r file; do rm -f "$prefix/$file"; done
    rm -rf "${prefix:?}/lib/$program"
    ! booted || systemctl daemon-reload
    exit 0
fi

first=yes
[ ! -e "$prefix/bin/$program" ] || first=
umask 022
# Written, synced and only then renamed, so that a power cut leaves each file old or new.
files | while read -r file; do
    mkdir -p "$prefix/${file%/*}"
    cat "$file" >"$prefix/$file.new"
    [ "${file%%/*}" != bin ] || chmod 755 "$prefix/$file.new"
done
# The copy, since this folder may be on a filesystem that runs nothing.
if ! "$prefix/bin/$program.new" --version >/dev/null; then
    files | while read -r file; do rm -f "$prefix/$file.new"; done
    echo "This $program doesn't run here. Is it for another architecture?" >&2
    exit 1
fi
sync
files | while read -r file; do mv -f "$prefix/$file.new" "$prefix/$file"; done
sync

if ! command -v systemctl >/dev/null; then
    echo "Installed $prefix/bin/$program. There is no systemd here, so no service was set up."
    exit 0
fi
systemd-sysusers "$service.conf"
systemd-tmpfiles --create "$service.conf" || true
! booted || systemctl daemon-reload
if [ "$program" = fleetctl ]; then
    ! booted || systemctl try-restart fleet-hub.service
    exit 0
fi
[ -z "$first" ] || systemctl enable --quiet fleet-agent.service
if [ ! -e /etc/fleet-agent/config.toml ]; then
    echo "fleet-agent has no config yet. Copy $prefix/share/doc/fleet-agent/examples/config.toml to"
    echo "/etc/fleet-agent/, edit it, and run 'systemctl restart fleet-agent'."
elif booted && { systemctl --quiet is-enabled fleet-agent.service || systemctl --quiet is-active fleet-agent.service; }; then
    systemctl restart fleet-agent.service || true
fi
