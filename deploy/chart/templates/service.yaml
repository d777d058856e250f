# Its name is the daemons' --peers. One that is starting or draining may have groups too.
apiVersion: v1
kind: Service
{{ include "expertd.metadata" (list . "" dict) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "expertd.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int .Values.ports.grpc }}}
