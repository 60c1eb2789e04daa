#!/usr/bin/env bash
# Fetches the real releases whose differences `make bench` sends, and prints their folder.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/target/tools/layers
mkdir -p "$folder"

# Both versions are installed at one path, which their compiled files hold.
for release in django==5.1.3 django==5.1.4 numpy==2.1.2 numpy==2.1.3; do
    [[ -d $folder/${release/==/-} ]] && continue
    [[ -d $folder/venv ]] || python3 -m venv "$folder/venv" >&2
    rm -rf "$folder/site"
    "$folder/venv/bin/pip" install --quiet --no-deps --target "$folder/site" "$release" >&2
    mv "$folder/site" "$folder/${release/==/-}"
done

for suite in bookworm bookworm-security; do
    for package in libc6 libssl3 python3.11-minimal libpython3.11-minimal libpython3.11-stdlib; do
        scripts/debian-file.sh "$suite" "$package" "$folder/$suite/$package" >&2
    done
done

for version in 3.6.9 3.6.12; do
    ln -sfn "$(scripts/conda-tool.sh "traefik-$version" "traefik=$version")/bin" "$folder/traefik-$version"
done
echo "$folder"
