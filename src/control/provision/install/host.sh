#!/bin/sh
# The host's half of `fleetctl install`. It runs as root, in a private folder that also holds
# whatever was sent with it. Answers go to standard output, and reasons to standard error.
set -eu
export LC_ALL=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
etc=/etc/fleet-agent
# The connection may run through the agent that is being restarted. A step ends whole without it.
trap '' HUP PIPE

survey() {
    echo "machine=$(uname -m)"
    echo "bits=$(getconf LONG_BIT 2>/dev/null)"
    echo "dpkg=$(dpkg --print-architecture 2>/dev/null)"
    [ ! -d /run/systemd/system ] || echo systemd=yes
    [ ! -e $etc/config.toml ] || echo configured=yes
    echo "unit=$(systemctl is-enabled fleet-agent.service 2>/dev/null)"
    # shellcheck disable=SC2016 # dpkg's own placeholders
    state=$(dpkg-query -W -f '${db:Status-Status} ${Version}' fleet-agent 2>/dev/null) || state=
    if [ -e /usr/local/lib/systemd/system/fleet-agent.service ]; then
        echo format=tarball
        echo "version=$(fleet-agent --version 2>/dev/null | cut -d' ' -f2)"
    elif [ "${state%% *}" = installed ]; then
        echo format=deb
        # 'fleetctl upgrade' replaces the program without telling dpkg.
        if [ -d /usr/lib/fleet-agent/previous ]; then state=$(fleet-agent --version 2>/dev/null) || true; fi
        echo "version=${state#* }"
    fi
}

install_deb() {
    # A machine that has just booted is often busy with its own updates.
    tries=0
    until dpkg --install package >log 2>&1; do
        tries=$((tries + 1))
        if [ $tries = 100 ] || ! grep -q 'locked by another process' log; then
            cat log >&2
            exit 1
        fi
        sleep 3
    done
}

install_tarball() {
    mkdir unpacked
    tar -xzmf package -C unpacked --strip-components 1
    sh unpacked/install.sh >log 2>&1 || {
        cat log >&2
        exit 1
    }
}

# Prints the id that the service would have with this folder as its config, seeing only what it can.
id_with() {
    chgrp -R fleet-agent "$1"
    chmod -R g+rX "$1"
    # shellcheck disable=SC2016 # for the inner shell
    unshare --mount sh -ec 'mount --bind "$0" "$1"; [ ! -d /home ] || mount -t tmpfs none /home; cd /
        exec runuser -u fleet-agent -- fleet-agent check' "$1" $etc >checked
    sed -n 's/^device_id = "\(.*\)"$/\1/p' checked | head -n 1
}

# Copies the present config into a folder.
copy_to() {
    mkdir -p "$1"
    for old in "$etc"/*; do [ ! -e "$old" ] || cp -RL "$old" "$1"; done
}

# Copies the files under `new` into a folder. A fragment replaces one of its name, whatever their numbers.
overlay() {
    # The config comes last, so that a host that has it has the rest.
    for file in new/config.d/* new/*.pem new/*.creds new/config.toml; do
        [ -f "$file" ] || continue
        place=$1/${file#new/}
        for old in "$1"/config.d/[0-9][0-9]-"${file#new/config.d/??-}"; do
            [ ! -e "$old" ] || place=$old
        done
        cmp -s "$file" "$place" && continue
        mkdir -p "${place%/*}"
        install -m 640 -g fleet-agent "$file" "$place.new"
        sync "$place.new"
        mv "$place.new" "$place"
        sync "${place%/*}"
        changed=yes
    done
}

# configure amend|afresh. Nothing changes unless the installed agent accepts the result.
configure() {
    mkdir trial
    [ "$1" = afresh ] || copy_to trial
    changed='' kept='' started=''
    overlay trial
    id_with trial >id
    if [ "$changed" ] && [ -e $etc/config.toml ]; then
        kept=$(mktemp -d "$etc/.before-XXXXXX")
        copy_to "$kept"
        sync
    fi
    [ "$1" = amend ] || [ -z "$kept" ] || rm -rf $etc/config.d
    overlay $etc
    if [ "$1" = afresh ]; then
        for old in "$etc"/*; do [ -e "new/${old##*/}" ] || [ -z "$kept" ] || rm -r "$old"; done
    fi
    systemctl --quiet is-enabled fleet-agent.service || systemctl --quiet enable fleet-agent.service
    if [ "$changed" ] || ! systemctl --quiet is-active fleet-agent.service; then
        systemctl restart fleet-agent.service
        started=yes
    fi
    printf '%s\n' "changed=$changed" "started=$started" "kept=$kept" "id=$(cat id)"
}

case $1 in
survey) survey ;;
deb) install_deb ;;
tarball) install_tarball ;;
config) cat $etc/config.toml ;;
configured-id)
    copy_to trial
    id_with trial
    ;;
hardware-id)
    mkdir trial
    echo 'nats.urls = "localhost"' >trial/config.toml
    id_with trial
    ;;
amend | afresh) configure "$1" ;;
doctor) runuser -u fleet-agent -- fleet-agent doctor 2>&1 || true ;;
esac
