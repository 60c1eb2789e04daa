.PHONY: demo test test-traefik traefik test-oidc oidc test-faults cluster kubernetes test-compat test-api test-compose chaos test-all test-versions test-kubernetes test-shipped test-vm test-workflows lint bench hot-code release dist

# A private server with three agents and a container on this machine, until Ctrl-C.
demo:
	@scripts/deps.sh demo
	cargo build --locked
	@exec cargo run --locked --quiet --bin fleetctl -- dev

# The tests mostly wait, so more of them run at once than there are cores.
test:
	@scripts/deps.sh test
	scripts/as-root.sh test --locked -- --test-threads=6 --skip traefik:: --skip by_oidc:: --skip chaos:: --skip ::slow_ --skip in_kubernetes:: $(FILTER)

# Apart from the others, since Debian has no Traefik and fetching it takes micromamba.
test-traefik: traefik
	@scripts/deps.sh test
	scripts/as-root.sh test --locked -- --test-threads=6 traefik::$(FILTER)

traefik:
	@scripts/conda-tool.sh traefik 'traefik>=3.7' >/dev/null

# Apart too, since they take Node and a newer nats-server than Debian 12's.
test-oidc: oidc
	@scripts/deps.sh test
	scripts/as-root.sh test --locked --test integration -- --test-threads=6 by_oidc::$(FILTER)

oidc:
	@scripts/oidc-provider.sh

# Apart too, since a killed node of Debian 12's nats-server may never catch up. Debian 13's is the oldest fit for a cluster.
ON_CLUSTER = NATS_SERVER=$${NATS_SERVER:-$(CURDIR)/target/tools/nats-trixie/usr/sbin/nats-server} \
	scripts/as-root.sh test --locked --test integration --
test-faults: cluster
	$(ON_CLUSTER) --test-threads=6 chaos::$(FILTER)

cluster:
	@scripts/deps.sh test
	scripts/debian-file.sh trixie nats-server target/tools/nats-trixie

# The promises to users of the last release.
test-compat: test-api
	@scripts/deps.sh test
	scripts/released.sh programs
	scripts/as-root.sh test --locked --test compat -- --test-threads=6 --skip api:: $(FILTER)

# Only that programs written against its Rust items still compile.
test-api:
	scripts/released.sh source
	cargo test --locked --test compat -- api::$(FILTER)

# Against Docker's own programs. The same SEED gives the same files, and CORPUS=FOLDER compares that folder's instead.
PROJECTS ?= 1000
DOCKER = $(CURDIR)/target/tools/docker
test-compose:
	@scripts/deps.sh test
	scripts/debian-file.sh bookworm docker.io $(DOCKER)/engine
	scripts/debian-file.sh bookworm containerd $(DOCKER)/containerd
	COMPOSE="$$(scripts/conda-tool.sh docker-compose 'docker-compose>=5')/bin/docker-compose" \
		DOCKER_BIN=$(DOCKER)/engine/usr/bin:$(DOCKER)/engine/usr/sbin:$(DOCKER)/containerd/usr/bin \
		PROJECTS=$(PROJECTS) SEED=$(SEED) CORPUS=$(CORPUS) \
		scripts/as-root.sh test --locked --test integration -- --nocapture ::slow_$(FILTER)

# The faults again, at length. The same SEED gives the same faults.
FAULTS ?= 1000
NODE_FAULTS ?= 30
SEED ?= $(shell date +%s)
chaos: cluster
	FAULTS=$(FAULTS) SEED=$(SEED) $(ON_CLUSTER) --nocapture chaos::a_seeded_run
	NODE_FAULTS=$(NODE_FAULTS) SEED=$(SEED) $(ON_CLUSTER) --nocapture chaos::cluster

# With the slow suites.
test-all: test test-traefik test-oidc test-faults test-compat test-compose chaos test-versions test-kubernetes test-shipped test-vm test-workflows

test-versions: traefik
	@scripts/deps.sh test
	scripts/test-versions.sh $(FILTER)

kubernetes:
	@scripts/conda-tool.sh kubernetes kubernetes-server kubernetes-client etcd >/dev/null

test-kubernetes: kubernetes
	@scripts/deps.sh test
	scripts/as-root.sh test --locked --test integration -- --test-threads=2 in_kubernetes::$(FILTER)
	$(if $(FILTER),,scripts/test-kubernetes.sh)

# `kube play` in podman 4.3 leaves Secrets in Base64, so the image's tests take a newer one.
test-shipped: dist kubernetes
	@scripts/deps.sh test
	@scripts/deps.sh shipped
	scripts/rootfs.sh
	DIST=target/dist-newer VERSION=99.0.0 PROGRAMS=fleet-agent packaging/build.sh amd64
	PODMAN="$$(scripts/conda-tool.sh podman 'podman>=5')/bin/podman" \
		scripts/as-root.sh test --locked --test shipped -- --test-threads=1 $(FILTER)

# Power cuts and awkward boots of a whole machine. ARCH=amd64 is quicker. PACKAGE=FILE tries another package.
ARCH ?= arm64
CUTS ?= 10
test-vm:
	@scripts/deps.sh test
	@scripts/deps.sh dist
	@scripts/deps.sh vm
	scripts/vm.sh $(ARCH)
	PROGRAMS=fleet-agent cross/build.sh $(ARCH)
	DIST=target/dist-vm PROGRAMS=fleet-agent packaging/build.sh $(ARCH)
	ARCH=$(ARCH) CUTS=$(CUTS) SEED=$(SEED) scripts/as-root.sh test --locked --test vm -- --test-threads=1 --nocapture $(FILTER)

test-workflows:
	@scripts/deps.sh lint
	"$$(command -v actionlint || echo "$$(scripts/conda-tool.sh actionlint actionlint)/bin/actionlint")"

lint:
	@scripts/deps.sh lint
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --test compat --test shipped --test vm -- -D warnings
	cargo clippy --locked --no-default-features -- -D warnings
	scripts/lint-page.sh
	shellcheck .ci/run */*.sh packaging/deb/*/p* packaging/terraform/*.sh $$(find src -name '*.sh')

# The agent as devices get it, without the operator's side, and fleetctl: in target/release and target/speed.
release:
	cargo build --locked --release --no-default-features --bin fleet-agent
	cargo build --locked --profile speed --bin fleetctl

# Static binaries, packages, tarballs, the images and their checksums, in target/dist.
dist:
	@scripts/deps.sh dist
	cross/build.sh
	packaging/build.sh
	packaging/image.sh

# Of the static binaries that users get, or with LIBC=glibc of `make release`. The driver only starts
# and watches processes, so it needs no optimising itself.
NATIVE = $(subst x86_64,amd64,$(subst aarch64,arm64,$(shell uname -m)))
bench: kubernetes
	@scripts/deps.sh bench
ifeq ($(LIBC),glibc)
	$(MAKE) release
	install -D -t target/bench target/release/fleet-agent target/speed/fleetctl
else
	@scripts/deps.sh dist
	cross/build.sh $(NATIVE)
	install -D -t target/bench target/cross/bin/$(NATIVE)/*
endif
	scripts/released.sh bench
	cargo build --locked --profile speed --example load
	install -t target/bench target/speed/examples/load
	scripts/as-root.sh bench --locked --profile dev --bench bench -- $(FILTER)

# Writes cross/hot-code.txt anew. An old list does no harm, but the agent's memory creeps up.
hot-code:
	@scripts/deps.sh hot-code
	CARGO_PROFILE_RELEASE_STRIP=false $(MAKE) bench FILTER=hot-code
