#!/bin/bash
# test.sh TIER...: runs those tiers. See docs/testing.md.
# shellcheck source=scripts/env.sh
source "$(dirname "$0")/env.sh"
cd "$ROOT" || exit

# The path of a test binary. Everything is built at once, so that no crate is built twice with
# different features.
test_binary() {
  cargo test --locked --workspace --all-targets --no-run --message-format=json-render-diagnostics |
    jq -r --arg name "$1" 'select(.target.name == $name and .profile.test).executable'
}

run_tests() { CARGO_MANIFEST_DIR=$ROOT/e2e "$(test_binary "$1")" "${@:2}"; }

tier_lint() {
  local generated
  cargo fmt --all --check
  cargo check --locked --workspace --all-targets
  cargo clippy --locked --workspace --all-targets -- -D warnings
  grep -rlE '^(#!/bin/(ba)?sh|#!/usr/bin/env bash|# shellcheck shell)' .ci e2e scripts |
    xargs shellcheck --external-sources
  cargo deny --locked --log-level error check licenses bans sources
  helm lint --strict --kube-version "$KUBERNETES_VERSION" charts/static-egress
  cargo build --locked --workspace --all-targets
  generated=$(mktemp -d)
  "$CARGO_TARGET_DIR/debug/examples/crdgen" "$generated"
  diff -r "$generated" charts/static-egress/crds || die "the chart's CRDs are out of date: run make crds"
  rm -r "$generated"
}

tier_unit() {
  cargo test --locked --workspace --lib --bins --test plugin --test azure
}

tier_datapath() {
  local binary
  binary=$(test_binary datapath)
  say "data path, on the userspace engine"
  WIREGUARD_BACKEND=userspace "$binary" --test-threads=4
  export WIREGUARD_BACKEND=kernel
  if unshare --net ip link add probe type wireguard 2>/dev/null; then
    say "data path, on this kernel's WireGuard"
    "$binary"
  else
    say "data path, on Debian's kernel under QEMU, because this one has no WireGuard"
    VM_ENV=WIREGUARD_BACKEND VM_CPUS=2 VM_TIMEOUT=900 scripts/in-vm.sh "$binary" --test-threads=4
  fi
}

# Many seeds, which are worth the minutes that optimising the hot crates takes.
tier_simulation() {
  local crate optimise=()
  for crate in egress-controller egress-e2e serde_json url; do
    optimise+=(--config "profile.dev.package.$crate.opt-level=2")
    # They turn on the standard library's own checks, which are slow to build and to run.
    optimise+=(--config "profile.dev.package.$crate.debug-assertions=false")
  done
  SEEDS=${SEEDS:-10000} cargo test --locked "${optimise[@]}" --workspace --test azure no_crash
}

tier_controller() { run_tests controller; }

# in_lab POOL TEST-ARGUMENT...: in a lab of its own, so that one that is being explored is left alone.
# The user's Docker holds only one.
in_lab() {
  export LAB_STATE=$CACHE/test-lab
  trap 'e2e/lab down' EXIT
  say "end to end, with a pool of the kind $1"
  e2e/lab down
  e2e/lab up --pool "$1" --set gatewayControllerManager.azureSyncSeconds=5
  run_tests kind --test-threads=1 "${@:2}"
}

tier_kind() { in_lab uniform; }

tier_pools() {
  local pool
  for pool in ${POOLS:-flex vms availability-set standalone}; do in_lab "$pool" pools::; done
}

tier_soak() { in_lab uniform --ignored --nocapture soak::; }

scripts/install-tools.sh
cargo build --locked --workspace --all-targets
for tier; do
  say "== $tier"
  "tier_$tier"
done
say "passed: $*"
