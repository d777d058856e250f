{{- if eq .Values.tls.mode "generated" }}
{{- /* A new CA at an upgrade would part the old daemons from the new. */}}
{{- $old := lookup "v1" "Secret" .Release.Namespace (include "expertd.secretName" .) }}
{{- $data := dig "data" dict $old }}
{{- $name := .Values.tls.name }}
{{- if not $data }}
{{- $ca := genCA "expertd-ca" 3650 }}
{{- $own := genSignedCert "expertd" nil (list $name) 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- else if ne $name (dig "metadata" "annotations" "expertd/tls-name" $name $old) }}
{{- fail (printf "tls.name is %q, but Secret %s was made for another; drain the nodes and delete it first" $name $old.metadata.name) }}
{{- end }}
apiVersion: v1
kind: Secret
{{ include "expertd.metadata" (list . "-tls" dict) }}
  annotations:
    expertd/tls-name: {{ quote $name }}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
