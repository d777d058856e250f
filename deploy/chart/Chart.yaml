apiVersion: v2
name: expertd
description: Moves tokens between the ranks of mixture-of-experts models, with a daemon on each node
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0" # For gRPC probes.
