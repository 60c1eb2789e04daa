#!/usr/bin/env bash
# Has a real API server accept what `fleetctl render` prints and the Terraform module makes,
# under the `restricted` Pod Security level.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$(scripts/conda-tool.sh kubernetes kubernetes-server kubernetes-client etcd)
terraform=$(scripts/conda-tool.sh terraform opentofu terraform-provider-kubernetes tflint)
module=$PWD/packaging/terraform
cargo build --locked --quiet --bins
PATH=$tools/bin:$terraform/bin:$PWD/target/debug:$PATH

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
    if ((SECONDS > 900)) || ! kill -0 "${servers[0]}" || ! kill -0 "${servers[1]}"; then
        tail api.log etcd.log
        exit 1
    fi
    sleep 1
done
# YAML 1.1 would read the names `on` and `no` as booleans, and `1e3` as a number.
kube create namespace on
kube label namespace on pod-security.kubernetes.io/{enforce,warn}=restricted

fleetctl init keys --host 127.0.0.1 --gateway-port 24444 >/dev/null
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

tofu fmt -check -diff "$module"
tflint --chdir "$module"
provider=$(find "$terraform" -type f -name 'terraform-provider-kubernetes*' ! -name '*.json' | head -n 1)
echo "provider_installation {
  dev_overrides { \"hashicorp/kubernetes\" = \"$(dirname "$provider")\" }
}" >tofurc
export TF_CLI_CONFIG_FILE=$work/tofurc KUBE_HOST=https://127.0.0.1:24443 KUBE_TOKEN=$token
KUBE_CLUSTER_CA_CERT_DATA=$(<certs/apiserver.crt) TF_VAR_pem=$(<edge/identity.pem)
export KUBE_CLUSTER_CA_CERT_DATA TF_VAR_pem
cp -r "$module" module
cat >module/test.auto.tfvars <<'EOF'
device_id = "Edge_01"
url = "https://127.0.0.1:24444"
image = "example.com/fleet-agent:1"
namespace = "terraform"
log_level = "info\n$(a)"
targets = { api = "127.0.0.1:24445" }
tolerations = [{}, { key = "dedicated", value = "true", effect = "NoSchedule" }]
wait_timeout_in_seconds = 5
EOF
kube create namespace terraform
kube label namespace terraform pod-security.kubernetes.io/{enforce,warn}=restricted
tofu_apply() { tofu -chdir=module apply -auto-approve -no-color "$@" >tofu.log 2>&1 || { tail -n 20 tofu.log && false; }; }
tofu_fails() { ! tofu_apply "$2" >/dev/null && grep "$1" tofu.log >/dev/null && ! grep 'PRIVATE KEY' tofu.log; }
tofu_apply
tofu -chdir=module plan -detailed-exitcode >/dev/null

apply tunnel -u 127.0.0.1:24444 -i edge/identity.pem --device-id Edge_01 --log-level $'info\n$(a)' \
    --target api=127.0.0.1:24445 --toleration '*' --toleration dedicated=true:NoSchedule
# Without what the provider spells out and Kubernetes assumes.
spec() {
    kube get deployment -n "$1" -l app.kubernetes.io/name=fleet-tunnel,app.kubernetes.io/instance=Edge_01 -o json | jq -eS '
        .items[0] | [.metadata.name, .spec] | del(.. | objects | (.optional, .privileged, .shareProcessNamespace | select(. == false)),
            (.mountPropagation | select(. == "None")), .containers[0].securityContext.runAsNonRoot)'
}
spec on >rendered.json
spec terraform | diff rendered.json -
# The server only warns of a Deployment, and Terraform doesn't show that.
kube get deployment -n terraform -o json | jq '.items[0].spec.template + {apiVersion: "v1", kind: "Pod"} | .metadata.name = "a"' >pod.json
kube create serviceaccount default -n terraform
kube create --dry-run=server -n terraform -f pod.json

# There is no kubelet, so the agent runs beside the server.
fleetctl serve --gateway 127.0.0.1:24444 2>hub.log &
servers+=($!)
tofu_fails 'not connected' -var=wait_connected=true
fleet-agent -u 127.0.0.1:24444 -i edge/identity.pem --target api=127.0.0.1:24445 2>agent.log &
servers+=($!)
tofu_apply -var=wait_connected=true -var=wait_timeout_in_seconds=90
tofu_fails 'Time ran out.*api' -var=wait_ready=true
busybox httpd -f -p 127.0.0.1:24445 -h module &
servers+=($!)
tofu_apply -var=wait_ready=true -var=wait_timeout_in_seconds=90
tofu_apply -destroy
[[ ! $(kube get deployment,secret -n terraform -o name) ]]
echo "The API server accepted them all, and Terraform waited as told."
