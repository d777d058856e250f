{{/* What the schema cannot say, or not clearly. */}}
{{- define "expertd.checkValues" -}}
{{- $values := .Values -}}
{{- if and (kindIs "float64" $values.image.tag) (lt (float64 $values.image.tag) 1000.0) -}}
{{- fail "image.tag needs quotes, or a version such as 1.0 would be read as 1" -}}
{{- end -}}
{{- $grace := include "expertd.seconds" $values.gracePeriod | int -}}
{{- if or (lt $grace 1) (gt $grace 3600) -}}
{{- fail (printf "gracePeriod is %v, but must be from 1s to 1h" $values.gracePeriod) -}}
{{- end -}}
{{- if and (eq $values.update.strategy "RollingUpdate") (lt $grace 30) -}}
{{- fail (printf "gracePeriod is %v, which a pod's replacement could outlast: give at least 30s, or set update.strategy to OnDelete" $values.gracePeriod) -}}
{{- end -}}
{{- if ne (len (list (int $values.ports.grpc) (int $values.ports.metrics) (int $values.ports.health) | uniq)) 3 -}}
{{- fail "ports.grpc, ports.metrics and ports.health must differ" -}}
{{- end -}}
{{- if ne (eq $values.tls.mode "secret") (not (empty $values.tls.secretName)) -}}
{{- fail "tls.secretName and tls.mode=secret go together" -}}
{{- end -}}
{{- if and $values.tls.issuerRef (or (ne $values.tls.mode "certManager") (not $values.tls.issuerRef.name)) -}}
{{- fail "tls.issuerRef needs a name, and tls.mode=certManager" -}}
{{- end -}}
{{- if ne $values.rdma.enabled (not (empty $values.rdma.resources)) -}}
{{- fail "rdma.enabled and rdma.resources go together: only a device plugin can give /dev/infiniband to a container that is not privileged" -}}
{{- end -}}
{{- $resources := include "expertd.resources" . | fromYaml -}}
{{- range $kind, $amounts := $resources -}}
{{- if hasKey $amounts "nvidia.com/gpu" -}}
{{- fail (printf "resources.%s has nvidia.com/gpu, which would take GPUs from workloads; gpu.enabled shows the daemon all of them" $kind) -}}
{{- end -}}
{{- end -}}
{{- with dig "limits" "memory" "" $resources -}}
{{- if lt (include "expertd.bytes" . | int64) (include "expertd.bytes" $resources.requests.memory | int64) -}}
{{- fail (printf "resources.limits.memory is %v, but the request, from sizing.hostWindows or resources.requests, is %v" . $resources.requests.memory) -}}
{{- end -}}
{{- end -}}
{{- $tenants := include "expertd.tenants" . | fromYaml -}}
{{- if gt (len $tenants) 64 -}}
{{- fail (printf "tenants has %d, with the default one, but the most is 64" (len $tenants)) -}}
{{- end -}}
{{- range $name, $tenant := $tenants -}}
{{- $bytes := dig "memory" 1024 $tenant | include "expertd.bytes" | int64 -}}
{{- if or (lt $bytes 1024) (ge $bytes 2199023255552) -}}
{{- fail (printf "tenants.%s.memory is %v, but must be from 1Ki to under 2Ti" $name $tenant.memory) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/*
The API server takes a DaemonSet whose pods it will refuse, so the install would seem to succeed.
Without a cluster, as under helm template, lookup finds nothing and this is left out.
*/}}
{{- define "expertd.checkCluster" -}}
{{- $values := .Values -}}
{{- if and $values.checkCluster (lookup "v1" "Namespace" "" "kube-system") -}}
{{- $namespace := .Release.Namespace -}}
{{- $label := "pod-security.kubernetes.io/enforce" -}}
{{- $level := lookup "v1" "Namespace" "" $namespace | dig "metadata" "labels" $label "privileged" -}}
{{- if ne $level "privileged" -}}
{{- fail (printf "namespace %s enforces Pod Security %s, which forbids the hostPath of hostDirectory: label it %s=privileged, or run the daemon as a sidecar" $namespace $level $label) -}}
{{- end -}}
{{- with and $values.gpu.enabled $values.gpu.runtimeClassName -}}
{{- if not (lookup "node.k8s.io/v1" "RuntimeClass" "" .) -}}
{{- fail (printf "gpu.runtimeClassName is %q, but there is no such RuntimeClass; make it empty if the NVIDIA runtime is the nodes' default" .) -}}
{{- end -}}
{{- end -}}
{{- with $values.priorityClassName -}}
{{- if not (lookup "scheduling.k8s.io/v1" "PriorityClass" "" .) -}}
{{- fail (printf "priorityClassName is %q, but there is no such PriorityClass" .) -}}
{{- end -}}
{{- end -}}
{{- with $values.tls.secretName -}}
{{- $data := lookup "v1" "Secret" $namespace . | dig "data" dict -}}
{{- if not (and (get $data "tls.crt") (get $data "tls.key") (get $data "ca.crt")) -}}
{{- fail (printf "tls.secretName is %q, but namespace %s has no such Secret with tls.crt, tls.key and ca.crt" . $namespace) -}}
{{- end -}}
{{- end -}}
{{- range list
  (list "tls.mode" (eq $values.tls.mode "certManager") "cert-manager.io/v1/Certificate")
  (list "podMonitor.enabled" $values.podMonitor.enabled "monitoring.coreos.com/v1/PodMonitor")
  (list "prometheusRule.enabled" $values.prometheusRule.enabled "monitoring.coreos.com/v1/PrometheusRule") -}}
{{- if and (index . 1) (not ($.Capabilities.APIVersions.Has (last .))) -}}
{{- fail (printf "%s needs %s, which the cluster lacks" (first .) (last .)) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
