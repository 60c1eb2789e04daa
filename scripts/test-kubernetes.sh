#!/usr/bin/env bash
# Has a real API server accept what `fleetctl render` prints, under the `restricted` Pod Security level.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/target/tools/kubernetes
[[ -d $tools ]] || micromamba create -y -q -p "$tools" -c conda-forge kubernetes-server kubernetes-client etcd
cargo build --locked --quiet --bin fleetctl
PATH=$tools/bin:$PWD/target/debug:$PATH

work=$(mktemp -d)
servers=()
trap '{ kill -KILL "${servers[@]}"; wait; } 2>/dev/null; rm -rf "$work"' EXIT
cd "$work"
export FLEETCTL_HOME=$work KUBECONFIG=$work/none

store=http://127.0.0.1:24379
etcd --data-dir etcd --listen-client-urls $store --advertise-client-urls $store \
    --listen-peer-urls http://127.0.0.1:24380 >etcd.log 2>&1 &
servers+=($!)
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >tokens
openssl genrsa -out accounts.key 2>/dev/null
kube-apiserver --etcd-servers $store --bind-address 127.0.0.1 --secure-port 24443 --cert-dir certs \
    --advertise-address 192.0.2.1 --endpoint-reconciler-type none --token-auth-file tokens \
    --authorization-mode RBAC --service-cluster-ip-range 10.0.0.0/24 --service-account-issuer test \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key >api.log 2>&1 &
servers+=($!)

kube() {
    kubectl --server https://127.0.0.1:24443 --certificate-authority certs/apiserver.crt --token "$token" \
        --cache-dir cache --warnings-as-errors "$@"
}
until kube get --raw /readyz >/dev/null 2>&1; do
    if ((SECONDS > 900)) || ! kill -0 "${servers[@]}"; then
        tail api.log etcd.log
        exit 1
    fi
    sleep 1
done
# YAML 1.1 would read the names `on` and `no` as booleans, and `1e3` as a number.
kube create namespace on
kube label namespace on pod-security.kubernetes.io/{enforce,warn}=restricted

fleetctl init keys --host hub.example >/dev/null
fleetctl device add edge --out edge >/dev/null
apply() { fleetctl render "$@" --image example.com/fleet-agent:1 --namespace on | kube apply -f -; }
for id in till-07 no 1e3 0x10 007 Till_07 "$(printf 'A%.0s' {1..63})"; do
    apply pod --device-id "$id" --nats-url nats://me:pw@nats --label open=yes --log-level $'info\n"a": $(b)'
done
apply pod --device-id plain --nats-url tls://nats --tls-ca keys/ca.pem
apply tunnel -u hub.example:8443 -i edge/identity.pem --target api=kubernetes.default:443 \
    --toleration '*' --toleration dedicated=true:NoSchedule
apply tunnel -u hub.example:8443 --existing-secret theirs --device-id other

# The check must be able to fail.
if fleetctl render pod --device-id root --nats-url nats --image a --namespace on |
    sed 's/runAsNonRoot: true/runAsNonRoot: false/' | kube apply -f - >/dev/null 2>&1; then
    echo "The server accepted a Pod that may run as root." >&2
    exit 1
fi
echo "The API server accepted them all."
