{{- /* The part of a policy's spec that picks the pods. It ignores failures, so that none can stop a plain pod. */}}
{{- define "static-egress.unguardedPods" -}}
failurePolicy: Ignore
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
matchConditions:
  - name: annotated
    expression: object.metadata.?annotations[?'kubernetes.azure.com/static-gateway-configuration'].hasValue()
  - name: not-host-network
    expression: "!object.spec.?hostNetwork.orValue(false)"
  - name: not-a-mirror
    expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
{{- end }}

{{- $component := list . "scheduling-guard" }}
{{- $label := "egressgateway.kubernetes.azure.com/cni-ready" }}
{{- if and .Values.schedulingGuard.enabled .Values.gatewayCNIManager.enabled (not .Values.dryRun) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec:
  {{- include "static-egress.unguardedPods" . | nindent 2 }}
  validations:
    - expression: object.spec.?nodeSelector[?'{{ $label }}'].orValue('') == 'true'
      message: >-
        this pod uses an egress gateway, but could start on a node before the CNI plugin is in place and leave by
        that node's address: add {{ $label }}: "true" to its spec.nodeSelector
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec:
  policyName: static-egress-scheduling-guard
  validationActions: [{{ .Values.schedulingGuard.unguardedPods }}]
{{- with $version := include "static-egress.mutatingPolicyVersion" . }}
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec:
  {{- include "static-egress.unguardedPods" $ | nindent 2 }}
  # A webhook may add the annotation after the first pass.
  reinvocationPolicy: IfNeeded
  mutations:
    # A nodeSelector is atomic, so an ApplyConfiguration cannot add to it.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          has(object.spec.nodeSelector)
          ? [JSONPatch{op: 'add', path: '/spec/nodeSelector/{{ replace "/" "~1" $label }}', value: 'true'}]
          : [JSONPatch{op: 'add', path: '/spec/nodeSelector', value: {'{{ $label }}': 'true'}}]
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec:
  policyName: static-egress-scheduling-guard
{{- end }}
{{- end }}
