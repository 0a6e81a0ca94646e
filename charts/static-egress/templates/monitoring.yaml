{{- $monitoring := .Values.monitoring | default dict }}
{{- $podMonitor := $monitoring.podMonitor | default dict }}
{{- $prometheusRule := $monitoring.prometheusRule | default dict }}
{{- $dashboard := $monitoring.dashboard | default dict }}
{{- if $podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "static-egress.monitoringMetadata" (list . "metrics" $podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: static-egress
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  {{- $endpoints := list }}
  {{- range $component := list "controller" "gateway-agent" "pod-agent" }}
  {{- $port := include "static-egress.metricsPort" (list $ $component) }}
  {{- if ne $port "0" }}
  {{- /* By address, as the pods declare no port: on the host's network that would claim it, and keep an agent off a node. */}}
  {{- $endpoint := dict "honorLabels" true "relabelings" (list
    (dict "action" "keep" "sourceLabels" (list "__meta_kubernetes_pod_container_name") "regex" $component)
    (dict "action" "replace" "sourceLabels" (list "__meta_kubernetes_pod_ip") "targetLabel" "__address__" "replacement" (printf "${1}:%s" $port))
    (dict "action" "replace" "targetLabel" "job" "replacement" (printf "static-egress-%s" $component))
  ) }}
  {{- with $podMonitor.interval }}{{ $_ := set $endpoint "interval" . }}{{ end }}
  {{- $endpoints = append $endpoints $endpoint }}
  {{- end }}
  {{- end }}
  podMetricsEndpoints:
    {{- toYaml $endpoints | nindent 4 }}
{{- end }}
{{- if and $prometheusRule.enabled (not .Values.dryRun) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "static-egress.monitoringMetadata" (list . "alerts" $prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $labels := merge (dict) ($dashboard.labels | default dict) (dict "grafana_dashboard" "1") }}
  {{- include "static-egress.monitoringMetadata" (list . "dashboard" $labels) | nindent 2 }}
data:
  static-egress.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
