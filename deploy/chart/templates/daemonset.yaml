{{- include "expertd.checkValues" . }}
{{- include "expertd.checkCluster" . }}
{{- $tenants := include "expertd.tenants" . | fromYaml | keys | sortAlpha }}
{{- $tls := ne .Values.tls.mode "insecure" }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "expertd.metadata" (list . "" dict) }}
spec:
  selector:
    matchLabels:
      {{- include "expertd.selector" . | nindent 6 }}
  minReadySeconds: {{ int .Values.update.minReadySeconds }}
  updateStrategy:
    type: {{ .Values.update.strategy }}
    {{- if eq .Values.update.strategy "RollingUpdate" }}
    rollingUpdate:
      maxSurge: 0 # A second daemon could not take the sockets.
      maxUnavailable: {{ include "expertd.text" .Values.update.maxUnavailable }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- merge (include "expertd.selector" . | fromYaml) .Values.podLabels | include "expertd.textMap" | nindent 8 }}
      annotations:
        {{- merge (dict "kubectl.kubernetes.io/default-container" "expertd") .Values.podAnnotations | include "expertd.textMap" | nindent 8 }}
    spec:
      priorityClassName: {{ include "expertd.priorityClassName" . | quote }}
      {{- with and .Values.gpu.enabled .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector:
        {{- include "expertd.nodeSelector" . | nindent 8 }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false # They could pass for EXPERTD_ variables.
      terminationGracePeriodSeconds: 10 # It counts against the groups' grace period.
      securityContext:
        runAsUser: 7410
        runAsGroup: 7410
        fsGroup: 7410
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # kubelet makes a hostPath as root's, and fsGroup does not reach it.
        - name: own-directories
          image: {{ include "expertd.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - chown
            - "7410:7410"
            {{- range $tenants }}
            - /run/expertd/{{ . }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          # The same, so that the pod can be of the Guaranteed class.
          resources:
            {{- include "expertd.resources" . | nindent 12 }}
          volumeMounts:
            {{- range $index, $name := $tenants }}
            - {name: socket-{{ $index }}, mountPath: /run/expertd/{{ $name }}}
            {{- end }}
      containers:
        - name: expertd
          image: {{ include "expertd.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            {{- if .Values.rdma.enabled }}
            # Without this, a user other than root would not get the capability.
            - /usr/local/libexec/setpriv
            - --inh-caps=+ipc_lock
            - --ambient-caps=+ipc_lock
            {{- end }}
            - /usr/local/bin/expertd
          args:
            {{- include "expertd.args" . | nindent 12 }}
          env:
            {{- include "expertd.env" . | nindent 12 }}
          ports:
            {{- range $name, $port := .Values.ports }}
            - {name: {{ $name }}, containerPort: {{ int $port }}}
            {{- end }}
          {{- $health := int .Values.ports.health }}
          startupProbe:
            grpc: {port: {{ $health }}, service: liveness}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            grpc: {port: {{ $health }}, service: liveness}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            grpc: {port: {{ $health }}, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          terminationMessagePolicy: FallbackToLogsOnError # So that the pod's status says why.
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- if .Values.rdma.enabled }}
              add: [IPC_LOCK]
              {{- end }}
          resources:
            {{- include "expertd.resources" . | nindent 12 }}
          volumeMounts:
            {{- range $index, $name := $tenants }}
            - {name: socket-{{ $index }}, mountPath: /run/expertd/{{ $name }}}
            {{- end }}
            - {name: records, mountPath: /var/lib/expertd}
            - {name: tmp, mountPath: /tmp}
            {{- if $tls }}
            - {name: tls, mountPath: /etc/expertd, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- range $index, $name := $tenants }}
        - name: socket-{{ $index }}
          hostPath:
            path: {{ printf "%s/%s" $.Values.hostDirectory $name | clean | quote }}
            type: DirectoryOrCreate
        {{- end }}
        - {name: records, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- if $tls }}
        - name: tls
          secret: {secretName: {{ include "expertd.secretName" . | quote }}, defaultMode: 288} # 0440
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
