#!/usr/bin/env bash
# Prints the folder of programs that Debian lacks, after installing them from conda-forge if need be.
# Usage: conda-tool.sh NAME PACKAGE...
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/target/tools/$1
shift
[[ -d $folder ]] || micromamba create -y -q -p "$folder" -c conda-forge "$@" >&2
echo "$folder"
