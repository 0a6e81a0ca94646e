#!/bin/bash
# Installs the plugin as a user would, by `cargo install` from a git URL, and has kubectl run it.
# It takes the last commit, not the working tree.
# shellcheck source=scripts/env.sh
source "$(dirname "$0")/env.sh"
"$ROOT/scripts/install-tools.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git init --quiet --bare --initial-branch=main "$work/repository"
git -C "$work/repository" fetch --quiet --update-shallow "$ROOT" HEAD:main
cd "$work" || exit

cargo install --debug --locked --root "$work" --git "file://$work/repository" kubectl-egress
[[ $(ls bin) == kubectl-egress ]] || die "expected only kubectl-egress, but it installed: $(ls bin)"
PATH=$work/bin:$PATH kubectl egress --version
say "the plugin installs from a git URL"
