#!/usr/bin/env bash
# Unpacks one package of another Debian suite into a folder, from the mirror that apt uses.
# On another system than Debian, DEBIAN_MIRROR names one, and debian-archive-keyring must be installed.
# Usage: debian-file.sh SUITE PACKAGE FOLDER
set -euo pipefail
suite=$1 package=$2 folder=$3
[[ -d $folder ]] && exit 0

label=Debian
[[ $suite == *-security ]] && label=Debian-Security
# shellcheck disable=SC2016 # apt's own placeholder
mirror=$(apt-get indextargets --format '$(REPO_URI)' "Label: $label" | head -n 1)
if [[ ${DEBIAN_MIRROR:-} ]]; then
    mirror="[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${DEBIAN_MIRROR%/}"
    [[ $label == Debian ]] || mirror+=-security
fi
[[ $mirror ]] || {
    echo "apt has no Debian mirror to fetch $package from; set DEBIAN_MIRROR to the URL of one." >&2
    exit 1
}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# A private apt checks the suite's signature, where this machine has its key, and the file's hash.
mkdir -p "$work/lists/partial"
echo "deb $mirror $suite main" >"$work/sources.list"
apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$work/lists" -o Dir::Cache=- -o "APT::Sandbox::User=$(id -un)")
echo "Fetching $package from Debian $suite."
"${apt[@]}" update
(cd "$work" && "${apt[@]}" download "$package/$suite")
mkdir -p "$(dirname "$folder")"
dpkg-deb -x "$work"/*.deb "$folder"
