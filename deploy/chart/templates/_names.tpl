{{/* Short enough for a suffix, and fit to be a Service's name, which a release's need not be. */}}
{{- define "expertd.name" -}}
{{- $name := replace "." "-" .Release.Name -}}
{{- if not (and (contains "expertd" $name) (regexMatch "^[a-z]" $name)) -}}
{{- $name = printf "expertd-%s" $name -}}
{{- end -}}
{{- if gt (len $name) 53 -}}
{{- $name = printf "%s-%s" (trunc 44 $name) (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "expertd.selector" -}}
app.kubernetes.io/name: expertd
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end -}}

{{- define "expertd.labels" -}}
{{ include "expertd.selector" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ quote .Release.Service }}
{{- end -}}

{{/* Takes a list: the root, a suffix for the name, and more labels. */}}
{{- define "expertd.metadata" -}}
{{- $root := first . -}}
metadata:
  name: {{ include "expertd.name" $root }}{{ index . 1 }}
  namespace: {{ quote $root.Release.Namespace }}
  labels:
    {{- merge (include "expertd.labels" $root | fromYaml) (last .) | include "expertd.textMap" | nindent 4 }}
{{- end -}}

{{- define "expertd.image" -}}
{{- with .Values.image -}}
{{- if .digest -}}
{{- printf "%s@%s" .repository .digest | quote -}}
{{- else -}}
{{- printf "%s:%s" .repository (include "expertd.text" .tag | default $.Chart.AppVersion) | quote -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Each mode has its own, so that a change of mode finds no Secret of another's in its way. */}}
{{- define "expertd.secretName" -}}
{{- $suffix := eq .Values.tls.mode "generated" | ternary "tls" "issued" -}}
{{- .Values.tls.secretName | default (printf "%s-%s" (include "expertd.name" .) $suffix) -}}
{{- end -}}

{{/* A class belongs to no namespace, so its name has that too. */}}
{{- define "expertd.priorityClassName" -}}
{{- .Values.priorityClassName | default (printf "%s.%s" (include "expertd.name" .) .Release.Namespace) -}}
{{- end -}}
