.PHONY: demo test test-all test-versions test-kubernetes lint bench release

# A private server with three agents and a container on this machine, until Ctrl-C.
demo:
	@scripts/deps.sh demo
	cargo build --locked
	@exec cargo run --locked --quiet --bin fleetctl -- dev

# The tests mostly wait, so more of them run at once than there are cores.
test:
	@scripts/deps.sh test
	scripts/as-root.sh test --locked -- --test-threads=6 $(FILTER)

# With the slow suites.
test-all: test test-versions test-kubernetes

test-versions:
	@scripts/deps.sh test
	scripts/test-versions.sh $(FILTER)

test-kubernetes:
	@scripts/deps.sh test
	scripts/test-kubernetes.sh

lint:
	@scripts/deps.sh lint
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --no-default-features -- -D warnings
	shellcheck .ci/run scripts/*.sh

# The agent as devices get it, without the operator's side, and fleetctl: both in target/release.
release:
	cargo build --locked --release --no-default-features --bin fleet-agent
	cargo build --locked --release --bin fleetctl

# The driver only starts and watches processes, so it needs no optimising itself.
bench: release
	@scripts/deps.sh bench
	scripts/as-root.sh bench --locked --profile dev --bench bench -- $(FILTER)
