# For clusters that forbid hostPath: the pod has a daemon of its own, and needs no chart. It passes
# Pod Security "baseline" and "restricted". Sidecars need Kubernetes 1.29.
#
# Its groups stay within the pod. To span pods, give the daemon --listen, --peers and TLS as the
# chart does, and the model EXPERTD_JOB in place of --private. RDMA then needs IPC_LOCK, which
# "baseline" forbids, or a container runtime whose own limit on locked memory is lifted.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model
spec:
  selector:
    matchLabels: {app: model}
  template:
    metadata:
      labels: {app: model}
    spec:
      runtimeClassName: nvidia
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # It serves before the model starts, and until the model has ended.
        - name: expertd
          image: expertd:0.2.0 # Replace it with the one that you have pushed.
          restartPolicy: Always
          args:
            - --private
            - --require-gpu
            - --tenants=name=default users=any
            - --health-listen=[$(POD_IP)]:7412
            - --grace-period=2m
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # A GPU that is requested goes to one container only. So this one sees the node's others
            # too, and uses those that its ranks name.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          startupProbe:
            grpc: {port: 7412, service: liveness}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            grpc: {port: 7412, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 7412, service: readiness}
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 7410
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 1, memory: 2Gi}
          volumeMounts:
            - {name: expertd, mountPath: /run/expertd}
      containers:
        - name: model
          image: your-model
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {nvidia.com/gpu: 4}
          volumeMounts:
            - {name: expertd, mountPath: /run/expertd, readOnly: true}
      volumes:
        - {name: expertd, emptyDir: {}}
