#!/bin/sh
# Asks the gateway at $URL, as the device in $PEM, until it says OK or $TIMEOUT seconds have passed.
set -eu
: "${PEM:?}" "${URL:?}" "${TIMEOUT:?}"
command -v curl >/dev/null || {
    echo "Waiting needs curl." >&2
    exit 1
}
identity=$(mktemp)
trap 'rm -f "$identity"' EXIT
trap 'exit 1' INT TERM
printf '%s\n' "$PEM" >"$identity"
set -- --silent --show-error --globoff --max-time 10 --cert "$identity"
# As for the agent: the file's other certificates are the authority, or else the system's are.
[ "$(grep -c 'BEGIN CERTIFICATE' "$identity")" = 1 ] || set -- "$@" --cacert "$identity"

deadline=$(($(date +%s) + TIMEOUT))
while :; do
    answer=$(curl "$@" "$URL" 2>&1) || true
    [ "$answer" != OK ] || exit 0
    if [ "$(date +%s)" -ge "$deadline" ]; then
        printf 'Time ran out: %s\n' "$answer" | tr -cd '[:print:]\n' >&2
        exit 28
    fi
    sleep 1
done
