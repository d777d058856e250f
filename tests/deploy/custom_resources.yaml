# The fields of other projects' resources that the chart may use. Any other is refused.
cert-manager.io:
  Issuer:
    selfSigned: {}
    ca: {secretName: string}
  Certificate:
    isCA: boolean
    commonName: string
    duration: string
    secretName: string
    dnsNames: [string]
    usages: [string]
    privateKey: {algorithm: string, size: integer, encoding: string, rotationPolicy: string}
    issuerRef: {name: string, kind: string, group: string}
monitoring.coreos.com:
  PodMonitor:
    selector: {matchLabels: map}
    podMetricsEndpoints:
      - port: string
        interval: string
        relabelings: [{action: string, sourceLabels: [string], targetLabel: string, regex: string}]
  PrometheusRule:
    groups:
      - name: string
        rules:
          - {record: string, alert: string, expr: string, for: string, labels: map, annotations: map}
