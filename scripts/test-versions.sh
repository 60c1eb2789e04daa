#!/usr/bin/env bash
# The integration tests again, on newer builds of nats-server and podman.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/target/tools
suite() { scripts/as-root.sh test --locked --test integration -- --test-threads=6 --skip ::slow_ --skip in_kubernetes:: --skip by_oidc:: "$@"; }

for release in trixie sid; do
    scripts/debian-file.sh $release nats-server "$tools/nats-$release"
done
podman=$(scripts/conda-tool.sh podman 'podman>=5')

server() { find "$tools/nats-$1" -type f -name nats-server -path '*bin/*'; }
NATS_SERVER=$(server trixie) suite "$@"
NATS_SERVER=$(server sid) PODMAN=$podman/bin/podman suite "$@"
NETAVARK_FW=nftables PODMAN=$podman/bin/podman suite healing::network::a_port_and_a_name
