#!/bin/bash
# Builds both images from source, as $IMAGE_REPOSITORY/static-egress-{controller,agent}:$IMAGE_TAG.
#
# With no Docker engine on the machine, it starts the lab's own on bases bootstrapped from packages,
# and saves the images as one archive.
export LAB_STATE=${STATIC_EGRESS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/static-egress}/image-build
# shellcheck source=e2e/lab.d/common.sh
source "$(dirname "$0")/../e2e/lab.d/common.sh"
shopt -s inherit_errexit
repository=${IMAGE_REPOSITORY:-localhost}
tag=${IMAGE_TAG:-$(sed -n 's/^appVersion: //p' "$ROOT/charts/static-egress/Chart.yaml")}
arguments=()

# Stands in for the rust image: a C toolchain, this machine's Rust, and the crates.
import_build_image() {
  local base root=$STATE/build-root
  base=$(debian_root bookworm gcc,libc6-dev)
  mkdir -p "$root/.cargo"
  tar -C "$root" -xf "$base"
  cp -a "$(rustc --print sysroot)"/{bin,lib} "$root/usr/local/"
  quietly cargo vendor --locked --versioned-dirs --manifest-path "$ROOT/Cargo.toml" "$root/vendor"
  printf '[source.crates-io]\nreplace-with = "vendor"\n[source.vendor]\ndirectory = "/vendor"\n' >"$root/.cargo/config.toml"
  tar -C "$root" -cf - . | import_image "$REGISTRY/rust:1" "ENV CARGO_BUILD_JOBS=${CARGO_BUILD_JOBS:-default}"
  rm -rf "$root"
}

remove_state() {
  stop_sandbox
  rm -rf --one-file-system "$STATE"
}

if command docker info >/dev/null 2>&1; then
  docker() { DOCKER_BUILDKIT=1 command docker "$@"; }
else
  say "no Docker engine is running: starting one of our own"
  "$ROOT/scripts/install-tools.sh"
  download_docker_and_kind
  remove_state
  trap remove_state EXIT
  trap 'exit 130' INT TERM HUP
  mkdir -p "$STATE"
  echo own >"$STATE/engine"
  start_sandbox
  import_runtime_image
  import_build_image
  arguments=(--network=none --build-arg BUILD_IMAGE="$REGISTRY/rust:1" --build-arg RUNTIME_IMAGE="$RUNTIME_IMAGE")
fi

for image in controller agent; do
  say "building $repository/static-egress-$image:$tag"
  docker build "${arguments[@]}" -f "$ROOT/Dockerfile.$image" -t "$repository/static-egress-$image:$tag" "$ROOT"
done
docker run --rm --network=none "$repository/static-egress-controller:$tag" --version
docker run --rm --network=none -e CNI_COMMAND=VERSION "$repository/static-egress-agent:$tag" egress-cni

if ((${#arguments[@]})); then
  docker save -o "$CACHE/images.tar" "$repository"/static-egress-{controller,agent}:"$tag"
  say "saved both images to $CACHE/images.tar"
fi
