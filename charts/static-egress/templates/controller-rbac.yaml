{{- $component := list . "controller" }}
{{- if .Values.gatewayControllerManager.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "static-egress.metadata" $component | nindent 2 }}
  {{- with .Values.gatewayControllerManager.workloadIdentityClientId }}
  annotations:
    azure.workload.identity/client-id: {{ trim . | quote }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
rules:
  # Its UID tells this cluster from others.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [list, watch]
{{- if .Values.dryRun }}
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [staticgatewayconfigurations, gatewaylbconfigurations, gatewayvmconfigurations]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
{{- else }}
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [staticgatewayconfigurations]
    verbs: [get, list, watch, patch]
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [staticgatewayconfigurations/status]
    verbs: [update]
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [gatewaylbconfigurations, gatewayvmconfigurations]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [gatewaylbconfigurations/status, gatewayvmconfigurations/status]
    verbs: [patch]
  # Of pods it reads only those on gateway nodes and on nodes without a pod agent, which RBAC cannot say.
  - apiGroups: [""]
    resources: [nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [podendpoints]
    verbs: [get, list]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [aks-static-egress-gateway]
    verbs: [list, watch]
  - apiGroups: [acn.azure.com]
    resources: [nodenetworkconfigs]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "static-egress.metadata" $component | nindent 2 }}
rules:
{{- if .Values.dryRun }}
  - apiGroups: [""]
    resources: [secrets, pods, configmaps]
    verbs: [list, watch]
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [gatewaystatuses]
    verbs: [list, watch]
{{- else }}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch, create, patch, delete]
  # The records of addresses and selectors have names of the controller's choosing.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, patch, delete]
  {{- if .Values.drain.guard }}
  # The policy static-egress-drain-guard narrows this to guard pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [podtemplates]
    resourceNames: [static-egress-drain-guard]
    verbs: [list, watch]
  {{- end }}
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [gatewaystatuses]
    verbs: [list, watch]
  - apiGroups: [egressgateway.kubernetes.azure.com]
    resources: [gatewaystatuses/status]
    verbs: [patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [0a299682.microsoft.com]
    verbs: [get, update]
{{- end }}
{{- include "static-egress.bindings" $component }}
{{- end }}
