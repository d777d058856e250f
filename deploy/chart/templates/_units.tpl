{{/* A value as it was typed. Helm would print a large number from a file as 1e+06. */}}
{{- define "expertd.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end -}}

{{/* Labels and annotations are text, even where --set has made a number or a boolean. */}}
{{- define "expertd.textMap" -}}
{{- $texts := dict -}}
{{- range $key, $value := . -}}
{{- $_ := set $texts $key (include "expertd.text" $value) -}}
{{- end -}}
{{- toYaml $texts -}}
{{- end -}}

{{/* Takes a list, or text with commas. */}}
{{- define "expertd.commas" -}}
{{- $items := list -}}
{{- range kindIs "slice" . | ternary . (list .) -}}
{{- $items = append $items (include "expertd.text" .) -}}
{{- end -}}
{{- join "," $items -}}
{{- end -}}

{{/* Of a size that the schema has passed. As in Kubernetes, G is 10^9, and Gi is 2^30. */}}
{{- define "expertd.bytes" -}}
{{- $text := include "expertd.text" . | nospace | trimSuffix "B" -}}
{{- $number := regexFind "^[0-9.]+" $text -}}
{{- $units := dict "" 1 "k" 1e3 "K" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- mulf $number (get $units (trimPrefix $number $text)) | int64 -}}
{{- end -}}

{{/* Of a time that the schema has passed. A bare number is seconds. */}}
{{- define "expertd.seconds" -}}
{{- $seconds := 0.0 -}}
{{- range regexFindAll "[0-9.]+[hms]?" (include "expertd.text" . | nospace) -1 -}}
{{- $number := regexFind "^[0-9.]+" . -}}
{{- $seconds = mulf $number (get (dict "" 1 "s" 1 "m" 60 "h" 3600) (trimPrefix $number .)) | addf $seconds -}}
{{- end -}}
{{- ceil $seconds | int64 -}}
{{- end -}}
