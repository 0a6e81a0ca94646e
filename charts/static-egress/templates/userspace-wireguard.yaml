{{- $values := .Values.userspaceWireguard }}
{{- $component := list . "userspace-wireguard" }}
{{- if and $values.enabled (not .Values.dryRun) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "static-egress.metadata" $component | nindent 2 }}
spec:
  # The new engine waits beside the old. Connections through a node that is silent for 10 s would be reset.
  updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  selector:
    matchLabels:
      {{- include "static-egress.selector" $component | nindent 6 }}
  template:
    metadata:
      {{- include "static-egress.podMetadata" $component | trim | nindent 6 }}
    spec:
      {{- include "static-egress.pod" (list . $values) | nindent 6 }}
      automountServiceAccountToken: false
      hostNetwork: true
      tolerations:
        - operator: Exists
      containers:
        - name: wireguard
          {{- include "static-egress.container" (list . $values) | nindent 10 }}
          command: [egress-wireguard]
          # No liveness probe: a restart ends every tunnel on the node.
          readinessProbe:
            exec: {command: [egress-wireguard, --check]}
            # In an upgrade, one node's tunnels are back before the next node's go, so that the pauses do not add up.
            # With a surge, minReadySeconds can stall an upgrade.
            initialDelaySeconds: 8
            timeoutSeconds: 5
            periodSeconds: 10
          # For /dev/net/tun.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: wireguard, mountPath: /var/run/wireguard}
      volumes:
        - {{ include "static-egress.wireguardVolume" . }}
{{- end }}
