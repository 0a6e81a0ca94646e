# shellcheck shell=bash
# Sourced by every script: where things live, and how to report.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Downloads, build output and the running lab all stay outside the checkout.
CACHE=${STATIC_EGRESS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/static-egress}
KUBERNETES_VERSION=1.34.3
TOOLS=$CACHE/tools-$KUBERNETES_VERSION
export ROOT STATIC_EGRESS_CACHE=$CACHE
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$CACHE/target}
export PATH=$TOOLS/bin:$PATH:/usr/sbin:/sbin

say() { printf '[%3ss] %s\n' "$SECONDS" "$*" >&2; }

die() {
  echo "error: $*" >&2
  exit 1
}

# What the images hold.
build_optimised() {
  cargo build --locked --release --manifest-path "$ROOT/Cargo.toml" --workspace --exclude egress-e2e --exclude kubectl-egress
}

# wait_for SECONDS COMMAND...
wait_for() {
  local end=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || die "timed out waiting for: $*"
    sleep 0.2
  done
}

# quietly COMMAND...: shows the command's output only if it fails.
quietly() {
  local output status=0
  output=$("$@" 2>&1) || status=$?
  ((status == 0)) || echo "$output" >&2
  return "$status"
}
