# Checks a new cluster: a rank on each of two nodes runs dispatch and combine through the chart's
# daemons. The Job fails if a result is wrong or a node does not take part, and its log has the times.
#
#   kubectl -n expertd apply -f bench.yaml
#   kubectl -n expertd logs -f job/expertd-bench --pod-running-timeout=5m
#
# For more nodes, change each line that is marked. Without GPUs, make the device cpu and drop the limit.
apiVersion: batch/v1
kind: Job
metadata:
  name: expertd-bench
spec:
  completionMode: Indexed
  completions: 2 # Nodes
  parallelism: 2 # Nodes
  backoffLimit: 0
  activeDeadlineSeconds: 1200
  template:
    metadata:
      labels: {app: expertd-bench}
    spec:
      restartPolicy: Never
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: expertd-bench}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      containers:
        - name: bench
          image: expertd:0.2.0 # Replace it with the one that you have pushed.
          command: [expertctl, bench]
          args:
            - --nodes=2 # Nodes
            - --ranks=2 # Nodes, times the GPUs of each
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --device=cuda
            - --socket=/run/expertd/expertd.sock
            - --join-timeout=10m
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: expertd, mountPath: /run/expertd, readOnly: true}
      volumes:
        - name: expertd
          hostPath: {path: /run/expertd/default, type: Directory}
