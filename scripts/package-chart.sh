#!/bin/bash
# package-chart.sh FOLDER: packs the chart there, with $IMAGE_REPOSITORY and $IMAGE_TAG as its defaults.
# shellcheck source=scripts/env.sh
source "$(dirname "$0")/env.sh"
(($# == 1)) || die "usage: package-chart.sh FOLDER"
repository=${IMAGE_REPOSITORY:-}
[[ $repository =~ ^[a-z0-9][a-z0-9._:/-]*$ ]] ||
  die "set IMAGE_REPOSITORY to the images' registry and path, in lower case, not \"$repository\""

chart=$(mktemp -d)
trap 'rm -rf "$chart"' EXIT
cp -r "$ROOT/charts/static-egress/." "$ROOT/LICENSE" "$chart/"
# Not in place, for which macOS's sed has another syntax.
sed "s|^  imageRepository: localhost\$|  imageRepository: \"$repository\"|" \
  "$ROOT/charts/static-egress/values.yaml" >"$chart/values.yaml"
grep -qF ": \"$repository\"" "$chart/values.yaml" || die "found no place for the repository in values.yaml"
helm package "$chart" --destination "$1" ${IMAGE_TAG:+--app-version "$IMAGE_TAG"}
