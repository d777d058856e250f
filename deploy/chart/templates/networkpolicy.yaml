{{- if .Values.networkPolicy.enabled }}
# It covers neither pods on the host's network, nor RDMA, nor a pod's secondary interfaces.
# kubelet's probes need no rule, since a pod's own node always reaches it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "expertd.metadata" (list . "" dict) }}
spec:
  podSelector:
    matchLabels:
      {{- include "expertd.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # On every port, because the kernel picks the one for parcels.
    - from:
        - podSelector:
            matchLabels:
              {{- include "expertd.selector" . | nindent 14 }}
    {{- /* A rule from nobody would admit everybody. */}}
    {{- with .Values.networkPolicy.readers }}
    - from: {{ toJson . }}
      ports: [{port: {{ int $.Values.ports.grpc }}}]
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: {{ int $.Values.ports.metrics }}}]
    {{- end }}
{{- end }}
