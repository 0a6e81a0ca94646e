{{- $agent := .Values.gatewayDaemonManager }}
{{- $values := set (omit $agent "healthProbeBindPort") "resources" ($agent.probeResources | default dict) }}
{{- $component := list . "gateway-probe" }}
{{- if and $values.enabled (not .Values.dryRun) }}
# Answers the load balancer from the gateway agent's files, so that traffic outlives the agent.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "static-egress.metadata" $component | nindent 2 }}
spec:
  # The old pod and the new share the port by SO_REUSEPORT. Declaring it would keep the new one pending.
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "static-egress.selector" $component | nindent 6 }}
  template:
    metadata:
      {{- include "static-egress.podMetadata" $component | trim | nindent 6 }}
    spec:
      {{- include "static-egress.pod" (list . $values) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 5
      hostNetwork: true
      {{- include "static-egress.onGatewayNodes" . | nindent 6 }}
      securityContext: {{ include "static-egress.nonRootPod" . }}
      containers:
        - name: gateway-probe
          {{- include "static-egress.container" (list . $values) | nindent 10 }}
          command: [egress-gateway-probe]
          args:
            - --gateway-lb-probe-port={{ .Values.common.gatewayLbProbePort }}
          # No liveness probe: a restart takes the node out of the load balancer.
          readinessProbe:
            httpGet: {path: /healthz, port: {{ .Values.common.gatewayLbProbePort }}}
            # The old pod may be the one that answers, so the new gets time to listen. With a surge, minReadySeconds can stall an upgrade.
            initialDelaySeconds: 2
            timeoutSeconds: 5
            periodSeconds: 2
          securityContext: {{ include "static-egress.unprivilegedContainer" . }}
          volumeMounts:
            - {name: gateways, mountPath: /var/run/static-egress/gateways}
      volumes:
        - {{ include "static-egress.gatewaysVolume" . }}
{{- end }}
