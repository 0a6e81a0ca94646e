{{- /*
Refuses a gateway's pod that the webhook has not given its guard. These policies run in the API server, match
no plain pod, and ignore their own failures.

The second is given each gateway of the pod's namespace in turn.
*/}}
{{- if include "static-egress.isGuarded" . }}
{{- $annotation := "'kubernetes.azure.com/static-gateway-configuration'" }}
{{- range $name := list "scheduling-guard" "selector-guard" }}
{{- $component := list $ $name }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec:
  failurePolicy: Ignore
  {{- if eq $name "selector-guard" }}
  paramKind: {apiVersion: egressgateway.kubernetes.azure.com/v1alpha1, kind: StaticGatewayConfiguration}
  {{- end }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: unguarded
      expression: "object.spec.?initContainers[?0].name.orValue('') != 'static-egress-guard'"
    - name: not-host-network
      expression: "!object.spec.?hostNetwork.orValue(false)"
    - name: not-a-mirror
      expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
    - name: not-ours
      expression: >-
        request.namespace != '{{ $.Release.Namespace }}' ||
        !object.metadata.?annotations[?'egressgateway.kubernetes.azure.com/own-pod'].hasValue()
  variables:
    - name: labels
      expression: object.metadata.?labels.orValue({})
    {{- if eq $name "selector-guard" }}
    - name: selector
      expression: dyn(params.spec.?podSelector.orValue(dyn({})))
    - name: chosen
      expression: >-
        has(params.spec.podSelector) &&
        variables.selector.?matchLabels.orValue({}).all(key,
          key in variables.labels && variables.labels[key] == variables.selector.matchLabels[key]) &&
        variables.selector.?matchExpressions.orValue([]).all(term,
          (term.key in variables.labels && (term.operator.endsWith('In') ? variables.labels[term.key] in term.values : true))
          == (term.operator in ['In', 'Exists']))
    {{- else }}
    - name: chosen
      expression: >-
        object.metadata.?annotations[?{{ $annotation }}].hasValue() ||
        has(namespaceObject.metadata.annotations) && {{ $annotation }} in namespaceObject.metadata.annotations
    {{- end }}
  validations:
    - expression: "!variables.chosen"
      message: >-
        this pod uses an egress gateway, but static-egress-guard is not its first init container, so it could leave by
        its node's address. The webhook that adds it may be down: see the Deployment
        {{ $.Release.Namespace }}/static-egress-admission, and try again
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec:
  policyName: static-egress-{{ $name }}
  validationActions: [{{ $.Values.schedulingGuard.unguardedPods }}]
  {{- if eq $name "selector-guard" }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  {{- end }}
{{- end }}
{{- $component := list $ "host-network" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: host-network
      expression: object.spec.?hostNetwork.orValue(false) == true
    # A static pod runs whether or not its mirror is admitted, and only the mirror shows it.
    - name: not-a-mirror
      expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
    - name: not-named-before
      expression: "oldObject == null || !oldObject.metadata.?annotations[?{{ $annotation }}].hasValue()"
  validations:
    - expression: "!object.metadata.?annotations[?{{ $annotation }}].hasValue()"
      message: a hostNetwork pod cannot use an egress gateway, and would leave by its node's address. Remove one of the two
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "static-egress.clusterMetadata" $component | nindent 2 }}
spec:
  policyName: static-egress-host-network
  validationActions: [{{ $.Values.schedulingGuard.unguardedPods }}]
{{- end }}
