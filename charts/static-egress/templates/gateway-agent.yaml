{{- $values := .Values.gatewayDaemonManager }}
{{- $component := list . "gateway-agent" }}
{{- if $values.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "static-egress.metadata" $component | nindent 2 }}
spec:
  # Two probes of the load balancer, so that one node is back in rotation before the next leaves.
  minReadySeconds: 10
  selector:
    matchLabels:
      {{- include "static-egress.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "static-egress.selector" $component | nindent 8 }}
    spec:
      {{- include "static-egress.pod" (list . $values) | nindent 6 }}
      serviceAccountName: static-egress-gateway-agent
      hostNetwork: true
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: kubeegressgateway.azure.com/mode, operator: In, values: ["true"]}]
              - matchExpressions: [{key: kubernetes.azure.com/mode, operator: In, values: [gateway]}]
      containers:
        - name: gateway-agent
          {{- include "static-egress.container" (list . $values) | nindent 10 }}
          command: [egress-gateway-agent]
          args:
            - --health-probe-bind-port={{ $values.healthProbeBindPort }}
            - --gateway-lb-probe-port={{ .Values.common.gatewayLbProbePort }}
            - {{ include "static-egress.wireguardBackend" . }}
          # Only a privileged container can leave a mount on the node, and the namespace must outlive it.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: netns, mountPath: /var/run/netns, mountPropagation: Bidirectional}
            {{- if .Values.userspaceWireguard.enabled }}
            - {name: wireguard, mountPath: /var/run/wireguard}
            {{- end }}
      volumes:
        - {name: netns, hostPath: {path: /var/run/netns, type: DirectoryOrCreate}}
        {{- if .Values.userspaceWireguard.enabled }}
        - {{ include "static-egress.wireguardVolume" . }}
        {{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "static-egress.metadata" $component | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
rules:
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [staticgatewayconfigurations, gatewayvmconfigurations, podendpoints]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "static-egress.metadata" $component | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch]
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [gatewaystatuses]
    verbs: [list, watch, create, update]
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [gatewaystatuses/status]
    verbs: [patch]
{{- include "static-egress.bindings" $component }}
{{- end }}
