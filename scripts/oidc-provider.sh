#!/usr/bin/env bash
# Installs the OIDC provider that the tests run, and the NATS servers that have an auth callout.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/target/tools
for release in trixie sid; do
    scripts/debian-file.sh $release nats-server "$tools/nats-$release"
done
node=$(scripts/conda-tool.sh node 'nodejs>=22')
if [[ ! -d $tools/oidc/node_modules/oidc-provider ]]; then
    PATH=$node/bin:$PATH npm install --silent --ignore-scripts --prefix "$tools/oidc" oidc-provider@9.16 jose@6
fi
cp tests/fixtures/oidc-provider.mjs "$tools/oidc"
