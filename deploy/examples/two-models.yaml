# Two models that share each node's daemon, as the tenants of two-models.values.yaml.
#
# Each mounts its tenant's directory where the library looks by default. Mount the directory and
# not the socket, which is a new file after every restart. A pod's name serves as its job, which keeps
# replicas apart. The batch model must join with priority "low".
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
    spec:
      securityContext: {runAsUser: 1000}
      containers:
        - name: model
          image: your-chat-model
          env:
            - name: EXPERTD_JOB
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          resources:
            limits: {nvidia.com/gpu: 4}
          volumeMounts:
            - {name: expertd, mountPath: /run/expertd, readOnly: true}
      volumes:
        - name: expertd
          hostPath: {path: /run/expertd/chat, type: Directory}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batch
spec:
  selector:
    matchLabels: {app: batch}
  template:
    metadata:
      labels: {app: batch}
    spec:
      securityContext: {runAsUser: 2000}
      containers:
        - name: model
          image: your-batch-model
          env:
            - name: EXPERTD_JOB
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          resources:
            limits: {nvidia.com/gpu: 4}
          volumeMounts:
            - {name: expertd, mountPath: /run/expertd, readOnly: true}
      volumes:
        - name: expertd
          hostPath: {path: /run/expertd/batch, type: Directory}
