{{/* A component's image. Takes a list: the root context and the component's values. */}}
{{- define "static-egress.image" -}}
{{- $root := index . 0 }}{{ $values := index . 1 }}{{ $common := $root.Values.common }}
{{- include "static-egress.refuseUpstreamImages" $root }}
{{- $repository := $values.imageRepository | default $common.imageRepository | default "" | trim }}
{{- /* By way of JSON, because a tag that YAML took for a number would print as 2.0261225e+07. */}}
{{- $tag := $values.imageTag | default $common.imageTag | default $root.Chart.AppVersion | toJson | trimAll "\"" | trim -}}
{{ printf "%s:%s" (list (trimSuffix "/" $repository) (trim $values.imageName) | compact | join "/") $tag | quote }}
{{- end }}

{{/* Fails, naming them all, if values point at kube-egress-gateway's images or are its placeholders. */}}
{{- define "static-egress.refuseUpstreamImages" -}}
{{- $found := list }}
{{- range $section := list "common" "gatewayControllerManager" "gatewayDaemonManager" "gatewayCNIManager" }}
{{- $values := get $.Values $section }}
{{- $repository := $values.imageRepository | default "" | trim | lower }}
{{- $isPlaceholder := and (eq $repository "local") (eq (toString $values.imageTag) "test") }}
{{- if or $isPlaceholder (regexMatch "^mcr[.](microsoft[.]com|azure[.]cn)(/|$)" $repository) }}
{{- $found = append $found (printf "%s.imageRepository" $section) }}
{{- end }}
{{- if $values.imageName | default "" | trim | base | hasPrefix "kube-egress-gateway" }}
{{- $found = append $found (printf "%s.imageName" $section) }}
{{- end }}
{{- end }}
{{- with $found }}
{{- fail (printf "these values are for kube-egress-gateway's images: %s. Take them, and each imageTag that was meant for those images, out of your values" (join ", " .)) }}
{{- end }}
{{- end }}
