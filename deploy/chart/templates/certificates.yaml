{{- if eq .Values.tls.mode "certManager" }}
{{- $name := include "expertd.name" . }}
{{- if not .Values.tls.issuerRef }}
# Whoever the CA signs may read, or pose as a daemon, so the release gets its own.
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "expertd.metadata" (list . "-root" dict) }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "expertd.metadata" (list . "-ca" dict) }}
spec:
  isCA: true
  commonName: expertd-ca
  duration: 87600h
  secretName: {{ $name }}-ca
  # With the same key, what it signed before a renewal is still accepted.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: {{ $name }}-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "expertd.metadata" (list . "" dict) }}
spec:
  ca: {secretName: {{ $name }}-ca}
---
{{- end }}
# One for all daemons, and with no address: peers check only the name.
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "expertd.metadata" (list . "" dict) }}
spec:
  secretName: {{ include "expertd.secretName" . }}
  dnsNames: [{{ quote .Values.tls.name }}]
  usages: [digital signature, server auth, client auth]
  privateKey: {algorithm: ECDSA, size: 256, encoding: PKCS8, rotationPolicy: Always}
  issuerRef: {{ .Values.tls.issuerRef | default (dict "name" $name) | toJson }}
{{- end }}
