#!/bin/bash
# Tests the alerts and what the chart makes of them, and that docs/metrics.md is up to date.
# shellcheck source=scripts/env.sh
source "$(dirname "$0")/env.sh"
cd "$ROOT" || exit
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

render() {
  helm template test charts/static-egress --kube-version "$KUBERNETES_VERSION" \
    --show-only templates/monitoring.yaml --set "monitoring.$1.enabled=true" "${@:2}"
}

# The tests read the rules as the chart renders them.
render prometheusRule | sed '1,/^spec:/d' >"$work/alerts.yaml"
cp e2e/alerts.test.yaml "$work"
promtool check rules --lint-fatal "$work/alerts.yaml"
promtool test rules "$work/alerts.test.yaml"
while read -r alert; do
  grep -q "alertname=\"$alert\"" e2e/alerts.test.yaml || die "e2e/alerts.test.yaml never fires $alert"
done < <(sed -n 's/.*- alert: //p' "$work/alerts.yaml")

render dashboard | sed -n 's/^  static-egress.json: //p' | jq -j . | cmp - charts/static-egress/monitoring/dashboard.json

ports=$(render podMonitor --set gatewayControllerManager.metricsBindPort=0,gatewayCNIManager.metricsBindPort=null |
  sed -n 's/.*replacement: .*}://p' | xargs)
[[ $ports == "8080 8740" ]] || die "the PodMonitor scrapes the ports $ports"

cp docs/metrics.md "$work"
"$CARGO_TARGET_DIR/debug/examples/metricsgen" "$work/metrics.md"
diff "$work/metrics.md" docs/metrics.md || die "docs/metrics.md is out of date: run make docs"
