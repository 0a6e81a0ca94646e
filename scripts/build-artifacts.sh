#!/bin/bash
# build-artifacts.sh controller|agent FOLDER: what goes into an image, laid out as in the image.
set -euo pipefail
image=$1 out=$2
release=${CARGO_TARGET_DIR:-target}/release
mkdir -p "$out"/usr/local/bin "$out"/usr/share/doc/static-egress

case $image in
  controller)
    packages=(-p egress-controller)
    cargo build --release --locked "${packages[@]}"
    install "$release/egress-controller" "$out/usr/local/bin/"
    ;;
  agent)
    packages=(-p egress-gateway-agent -p egress-pod-agent -p egress-datapath)
    cargo build --release --locked "${packages[@]}"
    install "$release"/egress-{gateway-agent,pod-agent,wireguard} "$out/usr/local/bin/"
    # The plugin runs on the node, whose C library may be older than ours, so it is linked statically.
    cargo rustc --release --locked -p egress-pod-agent --bin egress-cni -- -C target-feature=+crt-static
    install "$release/egress-cni" "$out/usr/local/bin/"
    ;;
  *)
    echo "unknown image $image" >&2
    exit 2
    ;;
esac

notices=$out/usr/share/doc/static-egress
cp LICENSE NOTICE "$notices/"
cargo tree --locked "${packages[@]}" --edges normal,no-proc-macro --prefix none --no-dedupe --format '{p} {l}' |
  grep -v '^$\|^egress-' | sort -u >"$notices/THIRD-PARTY"
manifests=$(cargo metadata --locked --format-version 1 | grep -o '"manifest_path":"[^"]*"' | cut -d'"' -f4)
while read -r name version _; do
  crate=$name-${version#v}
  source=$(dirname "$(grep -F "/$crate/Cargo.toml" <<<"$manifests")")
  mkdir -p "$notices/licenses/$crate"
  find "$source" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) \
    -exec cp -t "$notices/licenses/$crate" {} +
done <"$notices/THIRD-PARTY"
find "$notices/licenses" -type d -empty -delete
