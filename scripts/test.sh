#!/bin/bash
# test.sh TIER...: runs those tiers. See docs/testing.md.
# shellcheck source=scripts/env.sh
source "$(dirname "$0")/env.sh"
cd "$ROOT" || exit

# One commit for each version of what we store. An upgrade from each must work.
RELEASES=(5286c29)

# The path of a test binary. Everything is built at once, so that no crate is built twice with
# different features.
test_binary() {
  cargo test --locked --workspace --all-targets --no-run --message-format=json-render-diagnostics |
    jq -r --arg name "$1" 'select(.target.name == $name and .profile.test).executable'
}

run_tests() { CARGO_MANIFEST_DIR=$ROOT/e2e "$(test_binary "$1")" "${@:2}"; }

tier_lint() {
  local generated page
  # A folder of its own has a lock of its own, so other tiers need not wait for it.
  local checks=(--locked --workspace --all-targets --target-dir "$CARGO_TARGET_DIR/lint")
  cargo fmt --all --check
  cargo check "${checks[@]}"
  cargo clippy "${checks[@]}" -- -D warnings
  grep -rlE '^(#!/bin/(ba)?sh|#!/usr/bin/env bash|# shellcheck shell)' .ci e2e scripts |
    xargs shellcheck --external-sources
  cargo deny --locked --log-level error check licenses bans sources
  helm lint --strict --kube-version "$KUBERNETES_VERSION" charts/static-egress
  generated=$(mktemp -d)
  "$CARGO_TARGET_DIR/debug/examples/crdgen" "$generated"
  diff -r "$generated" charts/static-egress/crds || die "the chart's CRDs are out of date: run make crds"
  "$CARGO_TARGET_DIR/debug/examples/docgen" charts/static-egress "$generated"
  cp docs/performance.* "$generated"
  "$CARGO_TARGET_DIR/debug/bench-report" "$generated" </dev/null
  for page in api.md troubleshooting.md values.md performance.{md,svg}; do
    diff "$generated/$page" "docs/$page" || die "docs/$page is out of date: run make docs"
  done
  rm -r "$generated"
  scripts/check-monitoring.sh
  scripts/check-scripts.sh
  actionlint .github/workflows/*.yaml
}

tier_unit() {
  cargo test --locked --workspace --lib --bins --test plugin --test azure --test pod
}

has_wireguard() { unshare --net ip link add probe type wireguard 2>/dev/null; }

tier_datapath() {
  local binary alone=(--ignored starved_cpu)
  binary=$(test_binary datapath)
  say "data path, on the userspace engine"
  NFT_VERSIONS=$(e2e/lab nft) WIREGUARD_BACKEND=userspace "$binary" --test-threads=6
  WIREGUARD_BACKEND=userspace "$binary" "${alone[@]}"
  export WIREGUARD_BACKEND=kernel
  if has_wireguard; then
    say "data path, on this kernel's WireGuard"
    "$binary"
    "$binary" "${alone[@]}"
  else
    say "data path, on Debian's kernel under QEMU, because this one has no WireGuard"
    # The number of ranges or ports, what the DNS proxy does with an answer, and when a host sticks, have nothing to do with the back end, and are slow to emulate.
    local skipped=(capacity:: fairness::beside sticky::{a_returning,a_sticky,without} names::{a_pod_teaches,a_removed,a_server,another_server,answers,any_other,at_the_limit,without_the_proxy_a_})
    VM_ENV=WIREGUARD_BACKEND VM_CPUS=2 VM_TIMEOUT=900 scripts/in-vm.sh "$binary" --test-threads=4 "${skipped[@]/#/--skip=}"
    VM_ENV=WIREGUARD_BACKEND VM_CPUS=2 scripts/in-vm.sh "$binary" "${alone[@]}"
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

tier_pod-simulation() { SEEDS=${SEEDS:-100000} cargo test --locked --release --package egress-model --test pod; }

tier_az() { scripts/check-az.sh; }

tier_controller() { run_tests controller; }

# start_lab [OPTION]...: a lab of its own, so that one that is being explored is left alone.
start_lab() {
  export LAB_STATE=$CACHE/test-lab
  say "end to end, in a new lab $*"
  has_lab=yes
  e2e/lab down
  e2e/lab up --set gatewayControllerManager.azureSyncSeconds=5 "$@"
}

# in_lab FILTER...: those tests, one at a time, whatever lab they say that they need.
in_lab() { run_tests kind --test-threads=1 --include-ignored "$@"; }

tier_kind() {
  local sharing=(audit:: destinations:: live:: metrics:: names:: tenants:: traffic:: waiting::)
  start_lab
  # A busy lab would starve its API servers.
  [[ -z ${controller_tier:-} ]] || await_background "$controller_tier"
  run_tests kind --test-threads=4 "${sharing[@]}"
  # The pools and aks tiers have these.
  local elsewhere=(pools::{a_machine,a_running,every,scaling} aks::behind installation::uninstalling)
  run_tests kind --test-threads=1 "${sharing[@]/#/--skip=}" "${elsewhere[@]/#/--skip=}"
}

tier_pools() {
  local pool
  for pool in ${POOLS:-uniform flex vms availability-set standalone}; do
    start_lab --pool "$pool"
    in_lab sources::{listed,one_address} pools::
  done
}

tier_aks() {
  local on_any_network=(traffic:: live::a_running aks::behind pools::every)
  start_lab --network node-subnet
  in_lab "${on_any_network[@]}" aks::a_pod_that_is_given
  start_lab --network kubenet --http-proxy
  in_lab "${on_any_network[@]}" aks::with_an_http_proxy installation::uninstalling
  start_lab --gateway-nodes 3
  in_lab aks::lockdown aks::the_rendered_chart
  in_lab pool_upgrade::
  start_lab --set tunnel.path=LoadBalancer
  in_lab addresses::behind
}

tier_destinations() {
  start_lab
  in_lab destinations:: names:: --skip=bench::
}

tier_kernel() {
  local kernel
  for kernel in ${KERNELS:-6.1 5.10 6.12}; do
    start_lab --kernel "$kernel"
    e2e/demo
    e2e/lab run kubectl delete pods,sgc --all
    in_lab kernel:: audit::a_partner names::however destinations::one_gateway_fails live::a_running failover::{a_dead_node,kubectl_drain} lifecycle::a_connection_outlives
    [[ $kernel != 6.1 ]] || upgrade_from_releases --kernel "$kernel"
  done
}

tier_upgrade() { upgrade_from_releases; }

# upgrade_from_releases [LAB-OPTION]...
upgrade_from_releases() {
  local release
  for release in "${RELEASES[@]}"; do
    start_lab --release "$release" "$@"
    in_lab release_upgrade::
  done
}

tier_soak() {
  WIREGUARD_BACKEND=userspace run_tests datapath --ignored handshake::
  export LAB_OPTIMISED=yes
  start_lab --workers 2
  # The second takes only the pods that test its joining.
  quietly e2e/lab run kubectl drain "$(e2e/lab info | jq -r '.workers[1]')" --ignore-daemonsets --delete-emptydir-data
  run_tests kind --test-threads=1 --ignored --nocapture soak:: outages::
}

BENCHMARKS=(--test-threads=1 --ignored --nocapture)

bench_datapath() {
  local binary on_kernel=(bench::{one_stream,small_packets})
  binary=$(test_binary datapath)
  WIREGUARD_ENGINE=$PROGRAMS/egress-wireguard WIREGUARD_GO=$(e2e/lab wireguard-go) WIREGUARD_BACKEND=userspace \
    DNS_PROXY=$PROGRAMS/egress-dns "$binary" "${BENCHMARKS[@]}" bench::
  export WIREGUARD_BACKEND=kernel
  if has_wireguard; then
    "$binary" "${BENCHMARKS[@]}" "${on_kernel[@]}"
  else
    VM_ENV="WIREGUARD_BACKEND VM_COUNTED" VM_COUNTED=yes VM_TIMEOUT=1800 scripts/in-vm.sh "$binary" "${BENCHMARKS[@]}" "${on_kernel[@]}" |
      sed 's/sample /&emulated-/'
  fi
}

bench_scale() { run_tests controller "${BENCHMARKS[@]}" bench::; }

bench_lab() {
  start_lab
  run_tests kind "${BENCHMARKS[@]}" bench::
}

bench_kernel() {
  start_lab --kernel 6.1
  TRIALS=${TRIALS:-10} run_tests kind "${BENCHMARKS[@]}" --exact bench::failover | sed 's/sample /&emulated-/'
}

tier_bench() {
  local part whole=(--whole)
  [[ -z ${BENCH:-} ]] || whole=()
  export LAB_OPTIMISED=yes PROGRAMS=$CARGO_TARGET_DIR/release
  build_optimised
  : >"$CACHE/bench.log"
  for part in ${BENCH:-datapath scale lab kernel}; do
    say "measuring: $part. The samples go to $CACHE/bench.log"
    "bench_$part" >>"$CACHE/bench.log"
  done
  "$CARGO_TARGET_DIR/debug/bench-report" "${whole[@]}" docs <"$CACHE/bench.log"
}

# The log of each process that runs beside this one.
declare -A background=()

# start_beside COMMAND...
start_beside() {
  local log
  log=$(mktemp)
  set -m
  "$@" </dev/null &>"$log" &
  background[$!]=$log
  set +m
}

# await_background [PROCESS]: waits for that one, or for all.
await_background() {
  local process status
  for process in ${1:-"${!background[@]}"}; do
    status=0
    wait "$process" || status=$?
    cat "${background[$process]}"
    rm "${background[$process]}"
    unset "background[$process]"
    ((status == 0)) || exit "$status"
  done
}

clean_up() {
  local process
  for process in "${!background[@]}"; do
    kill -- "-$process" 2>/dev/null || true
    rm -f "${background[$process]}"
  done
  [[ -z ${has_lab:-} ]] || e2e/lab down
}

trap clean_up EXIT
scripts/install-tools.sh
# It mostly waits for the disk, while the build has the CPU.
[[ $* != *kind ]] || start_beside e2e/lab download
cargo build --locked --workspace --all-targets
await_background
tiers=("$@")
# These two need only a CPU, and get what the others leave while they wait.
if [[ $* == "lint unit "* ]]; then
  start_beside nice -n 19 scripts/test.sh lint unit
  tiers=("${@:3}")
fi
for tier in "${tiers[@]}"; do
  say "== $tier"
  # A lab takes as long to start, and leaves a core idle.
  if [[ $tier == controller && $* == *"controller kind" ]]; then
    start_beside scripts/test.sh controller
    controller_tier=$!
  else
    "tier_$tier"
  fi
done
await_background
say "passed: $*"
