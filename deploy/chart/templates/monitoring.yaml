{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "expertd.metadata" (list . "" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "expertd.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ include "expertd.seconds" .Values.podMonitor.interval }}s
      # A node's series then go on when its pod is replaced.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: labeldrop, regex: pod}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "expertd.metadata" (list . "" .Values.prometheusRule.labels) }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "expertd.metadata" (list . "-dashboard" .Values.dashboard.labels) }}
data:
  expertd.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
