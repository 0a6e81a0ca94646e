{{- $annotation := "'kubernetes.azure.com/static-gateway-configuration'" }}
{{- $label := "egressgateway.kubernetes.azure.com/cni-ready" }}
{{- $stamp := "egressgateway.kubernetes.azure.com/selected" }}

{{- /* The part of a policy's spec that picks the pods. It ignores failures, so that none can stop a plain pod. */}}
{{- define "static-egress.guardedPods" -}}
failurePolicy: Ignore
{{- if .bySelector }}
paramKind: {apiVersion: egressgateway.kubernetes.azure.com/v1alpha1, kind: StaticGatewayConfiguration}
{{- end }}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
matchConditions:
  - name: not-host-network
    expression: "!object.spec.?hostNetwork.orValue(false)"
  - name: not-a-mirror
    expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
  - name: not-ours
    expression: >-
      request.namespace != '{{ .namespace }}' ||
      !object.metadata.?annotations[?'egressgateway.kubernetes.azure.com/own-pod'].hasValue()
variables:
  - name: named
    expression: object.metadata.?annotations[?{{ .annotation }}].hasValue()
  {{- if .bySelector }}
  - name: labels
    expression: object.metadata.?labels.orValue({})
  - name: selector
    expression: dyn(params.spec.?podSelector.orValue(dyn({})))
  - name: chosen
    expression: >-
      !variables.named && has(params.spec.podSelector) &&
      variables.selector.?matchLabels.orValue({}).all(key,
        key in variables.labels && variables.labels[key] == variables.selector.matchLabels[key]) &&
      variables.selector.?matchExpressions.orValue([]).all(term,
        (term.key in variables.labels && (term.operator.endsWith('In') ? variables.labels[term.key] in term.values : true))
        == (term.operator in ['In', 'Exists']))
  {{- else }}
  - name: chosen
    expression: >-
      variables.named ||
      has(namespaceObject.metadata.annotations) && {{ .annotation }} in namespaceObject.metadata.annotations
  {{- end }}
{{- end }}

{{- if and .Values.schedulingGuard.enabled .Values.gatewayCNIManager.enabled (not .Values.dryRun) }}
{{- /* The second kind is given each gateway of the pod's namespace in turn. */}}
{{- range $name, $bySelector := dict "scheduling-guard" false "selector-guard" true }}
{{- $component := list $ $name }}
{{- $pods := include "static-egress.guardedPods" (dict "bySelector" $bySelector "namespace" $.Release.Namespace "annotation" $annotation) }}
{{- $binding := dict "policyName" (print "static-egress-" $name) }}
{{- if $bySelector }}
{{- $_ := set $binding "paramRef" (dict "selector" dict "parameterNotFoundAction" "Allow") }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec:
  {{- $pods | nindent 2 }}
  validations:
    - expression: "!variables.chosen || object.spec.?nodeSelector[?'{{ $label }}'].orValue('') == 'true'"
      message: >-
        this pod uses an egress gateway, but could start on a node before the CNI plugin is in place and leave by
        that node's address: add {{ $label }}: "true" to its spec.nodeSelector
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec: {{ merge (dict "validationActions" (list $.Values.schedulingGuard.unguardedPods)) $binding | toJson }}
{{- with $version := include "static-egress.mutatingPolicyVersion" $ }}
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec:
  {{- $pods | nindent 2 }}
  # A webhook may add the annotation or a label after the first pass.
  reinvocationPolicy: IfNeeded
  mutations:
    # A nodeSelector is atomic, so an ApplyConfiguration cannot add to it.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.chosen ? [] : has(object.spec.nodeSelector)
          ? [JSONPatch{op: 'add', path: '/spec/nodeSelector/{{ replace "/" "~1" $label }}', value: 'true'}]
          : [JSONPatch{op: 'add', path: '/spec/nodeSelector', value: {'{{ $label }}': 'true'}}]
    # The plugin sees a pod's annotations, and so holds it back even if its node has not heard of the selector.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.chosen || variables.named ? [] : has(object.metadata.annotations)
          ? [JSONPatch{op: 'add', path: '/metadata/annotations/{{ replace "/" "~1" $stamp }}', value: 'true'}]
          : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {'{{ $stamp }}': 'true'}}]
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec: {{ toJson $binding }}
{{- end }}
{{- end }}
{{- end }}
