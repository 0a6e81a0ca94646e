{{/*
A component's image. Takes a list: the root context and the component's values.

The values may have been written for kube-egress-gateway, and then point at its images.
*/}}
{{- define "static-egress.image" -}}
{{- $root := index . 0 }}{{ $values := index . 1 }}{{ $common := $root.Values.common }}
{{- $repository := $values.imageRepository | default $common.imageRepository | default "" | trim }}
{{- $tag := $values.imageTag | default $common.imageTag }}

{{- /* A tag goes with the repository that it was written for. */}}
{{- if include "static-egress.isUpstreamSource" (list $repository $tag) }}
{{- $repository = $common.imageRepository | default "" | trim }}{{ $tag = $common.imageTag }}
{{- end }}
{{- if include "static-egress.isUpstreamSource" (list $repository $tag) }}
{{- $released := index $root.Chart.Annotations "static-egress/image-repository" }}
{{- if not $released }}
{{- fail (printf "%s holds kube-egress-gateway's images, not static-egress's: add --set common.imageRepository=YOUR_REGISTRY --set common.imageTag=%s" $repository $root.Chart.AppVersion) }}
{{- end }}
{{- $repository = $released }}{{ $tag = "" }}
{{- end }}

{{- $name := trim $values.imageName }}
{{- if hasPrefix "kube-egress-gateway" (base $name) }}
{{- /* Only the controller has replicas. */}}
{{- $name = hasKey $values "replicas" | ternary "static-egress-controller" "static-egress-agent" }}
{{- end }}

{{- /* By way of JSON, because a tag that YAML took for a number would print as 2.0261225e+07. */}}
{{- $tag = $tag | default $root.Chart.AppVersion | toJson | trimAll "\"" | trim -}}
{{ printf "%s:%s" (list (trimSuffix "/" $repository) $name | compact | join "/") $tag | quote }}
{{- end }}

{{/* Takes a repository and a tag. Not empty for Microsoft's registry, and for kube-egress-gateway's placeholders. */}}
{{- define "static-egress.isUpstreamSource" -}}
{{- $repository := index . 0 | lower }}
{{- if or (regexMatch "^mcr[.](microsoft[.]com|azure[.]cn)(/|$)" $repository) (and (eq $repository "local") (eq (toString (index . 1)) "test")) -}}
true
{{- end }}
{{- end }}
