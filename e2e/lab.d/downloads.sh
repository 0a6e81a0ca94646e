# shellcheck shell=bash
# What the lab takes from Debian, unpacked into the cache and never installed.

debian_mirror() {
  local mirror
  for _ in first-try after-update; do
    # shellcheck disable=SC2016 # apt expands this, not the shell
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sort -u | sed -n 1p)
    [[ -z $mirror ]] || break
    quietly apt-get update || true
  done
  [[ -n $mirror ]] || die "apt knows no Debian mirror"
  echo "$mirror"
}

# Debian 13's Docker, because 20.10 cannot run --privileged without CAP_SYS_RESOURCE.
download_docker_and_kind() {
  [[ ! -e $DEBS/usr/bin/wireguard-go ]] || return 0
  say "downloading Docker, kind, etcd and wireguard-go"
  local work=$DEBS.part deb mirror
  mirror=$(debian_mirror)
  rm -rf "$work"
  mkdir -p "$work"/{lists/partial,cache/archives/partial,empty,root}
  touch "$work/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$work/sources.list"
  local trixie=(-o Dir::Etc::sourcelist="$work/sources.list" -o Dir::Etc::sourceparts="$work/empty"
    -o Dir::State::lists="$work/lists" -o Dir::State::status="$work/status" -o Dir::Cache="$work/cache"
    -o APT::Sandbox::User=root)
  quietly apt-get "${trixie[@]}" update
  quietly env -C "$work" apt-get "${trixie[@]}" download kind etcd-server docker.io docker-cli docker-buildx wireguard-go
  quietly env -C "$work" apt-get -o APT::Sandbox::User=root download tini containerd runc
  for deb in "$work"/*.deb; do dpkg -x "$deb" "$work/root"; done
  rm -rf "$DEBS"
  mv "$work/root" "$DEBS"
  rm -rf "$work"
}

# debian_root SUITE PACKAGES: prints the path of a small Debian root file system, as a tar file.
debian_root() {
  local tar mirror
  tar=$CACHE/debian-$1-$(sha256sum <<<"$2" | cut -c1-12).tar
  if [[ ! -e $tar ]]; then
    say "bootstrapping Debian $1 with $2"
    mirror=$(debian_mirror) || return
    TMPDIR=$CACHE quietly unshare --mount sh -c 'mount -n -t tmpfs tmpfs /run && exec "$@"' - \
      mmdebstrap --mode=root --variant=essential --include="$2" \
      --dpkgopt='path-exclude=/usr/share/'{doc,man,locale}'/*' "$1" "$tar.part.tar" "$mirror" || return
    mv "$tar.part.tar" "$tar"
  fi
  echo "$tar"
}
