{{- if not .Values.priorityClassName }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "expertd.priorityClassName" . }}
  labels:
    {{- include "expertd.labels" . | nindent 4 }}
value: 1000000000 # The highest that is not the system's.
description: Every model on a node depends on its expertd.
{{- end }}
