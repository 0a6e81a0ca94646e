#!/bin/bash
# Installs what the tests and the lab need: Debian packages on the machine, the rest in the cache.
# shellcheck source=scripts/env.sh
source "$(dirname "$0")/env.sh"

command -v cargo >/dev/null || die "install Rust 1.95 or later first, for example with rustup"
command -v apt-get >/dev/null || die "the tests and the lab need Debian 12 or later"

missing=()
for package in busybox-static ca-certificates cpio curl gcc iproute2 iptables jq kmod libc6-dev \
  mmdebstrap nftables openssl procps qemu-system-x86 shellcheck util-linux wireguard-tools xz-utils; do
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
if ((${#missing[@]})); then
  ((EUID == 0)) || die "run this as root, to install: ${missing[*]}"
  say "installing ${missing[*]}"
  # One unreachable third-party source should not stop us; a missing package still will.
  quietly apt-get update || true
  quietly env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
fi

if [[ ! -e $TOOLS/.complete ]]; then
  command -v micromamba >/dev/null || die "install micromamba first: Kubernetes and Helm come from conda-forge"
  say "installing Kubernetes $KUBERNETES_VERSION, etcd, Helm and cargo-deny"
  rm -rf "$TOOLS"
  quietly micromamba create -y -p "$TOOLS" -c conda-forge etcd kubernetes-helm cargo-deny \
    kubernetes-{server,node,client}="$KUBERNETES_VERSION"
  touch "$TOOLS/.complete"
fi

if [[ ! -x $TOOLS/bin/actionlint ]]; then
  say "installing actionlint"
  quietly micromamba install -y -p "$TOOLS" -c conda-forge --freeze-installed actionlint
fi

# Unpacked and not installed, because Debian 12 has it only in the package that starts a server.
if [[ ! -x $TOOLS/bin/promtool ]]; then
  say "downloading promtool"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  download() { env -C "$work" apt-get -o APT::Sandbox::User=root download "$1"; }
  quietly apt-get update || true
  download promtool &>/dev/null || quietly download prometheus
  dpkg -x "$work"/*.deb "$work/root"
  install "$work/root/usr/bin/promtool" "$TOOLS/bin/"
fi
