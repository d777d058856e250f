# Two engines that share a pool of two shards, through the chart's daemons. Each shard has two
# servers, on any nodes, so one can fail, roll or be drained while requests go on.
#
#   kubectl scale deployment experts-0 --replicas 3
#   kubectl rollout restart deployment experts-0
#
# The image needs `pip install '.[vllm,transformers]'`. For new weights, start a pool of another name.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: experts-0
spec:
  replicas: 2
  selector:
    matchLabels: {app: experts, shard: "0"}
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {app: experts, shard: "0"}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: experts, shard: "0"}
      containers:
        - name: experts
          image: your-vllm-with-expertd
          command: [python, -m, expertd.experts, ibm-granite/granite-3.1-1b-a400m-instruct]
          args: [--pool=granite, --shard=0/2, --ready-file=/tmp/ready]
          readinessProbe:
            exec: {command: [test, -e, /tmp/ready]}
            periodSeconds: 2
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: expertd, mountPath: /run/expertd, readOnly: true}
      volumes:
        - name: expertd
          hostPath: {path: /run/expertd/default, type: Directory}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: experts-0
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: experts, shard: "0"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: experts-1
spec:
  replicas: 2
  selector:
    matchLabels: {app: experts, shard: "1"}
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {app: experts, shard: "1"}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: experts, shard: "1"}
      containers:
        - name: experts
          image: your-vllm-with-expertd
          command: [python, -m, expertd.experts, ibm-granite/granite-3.1-1b-a400m-instruct]
          args: [--pool=granite, --shard=1/2, --ready-file=/tmp/ready]
          readinessProbe:
            exec: {command: [test, -e, /tmp/ready]}
            periodSeconds: 2
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: expertd, mountPath: /run/expertd, readOnly: true}
      volumes:
        - name: expertd
          hostPath: {path: /run/expertd/default, type: Directory}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: experts-1
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: experts, shard: "1"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engines
spec:
  replicas: 2
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels: {app: engine}
    spec:
      containers:
        - name: engine
          image: your-vllm-with-expertd
          command: [vllm, serve, ibm-granite/granite-3.1-1b-a400m-instruct]
          args: ['--additional-config={"expertd": {"pool": "granite"}}']
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: expertd, mountPath: /run/expertd, readOnly: true}
      volumes:
        - name: expertd
          hostPath: {path: /run/expertd/default, type: Directory}
---
apiVersion: v1
kind: Service
metadata:
  name: granite
spec:
  selector: {app: engine}
  ports:
    - {name: http, port: 8000}
