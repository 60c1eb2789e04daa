#!/usr/bin/env bash
# Prints the folder of programs that Debian lacks, after installing them from conda-forge if need be.
# Usage: conda-tool.sh NAME PACKAGE...
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/target/tools/$1
shift
if [[ ! -d $folder ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "Please install micromamba, which fetches these from conda-forge: $*" >&2
        exit 1
    fi
    echo "Installing from conda-forge into $folder: $*" >&2
    micromamba create -y -q -p "$folder" -c conda-forge "$@" >&2
fi
echo "$folder"
