{{/* Takes the root context and a component's name. It is 0, for none, where a probe needs that port. */}}
{{- define "static-egress.metricsPort" -}}
{{- $all := (index . 0).Values }}{{ $component := index . 1 }}
{{- $values := get (dict "controller" $all.gatewayControllerManager "gateway-agent" $all.gatewayDaemonManager "pod-agent" $all.gatewayCNIManager) $component }}
{{- $default := eq $component "pod-agent" | ternary 8740 8080 }}
{{- $port := kindIs "invalid" $values.metricsBindPort | ternary $default $values.metricsBindPort | int }}
{{- $probed := eq $component "gateway-agent" | ternary $all.common.gatewayLbProbePort 0 | int }}
{{- or (eq $port $probed) (eq $port (int $values.healthProbeBindPort)) | ternary 0 $port }}
{{- end }}

{{/* Takes the root context, a name, and more labels. */}}
{{- define "static-egress.monitoringMetadata" -}}
{{- $metadata := include "static-egress.metadata" . | fromYaml }}
{{- range $label, $value := index . 2 }}
{{- $_ := set $metadata.labels $label (toString $value) }}
{{- end }}
{{- toYaml $metadata }}
{{- end }}
