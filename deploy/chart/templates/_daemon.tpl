{{/* The tenants, with the default one. */}}
{{- define "expertd.tenants" -}}
{{- $tenants := dict "default" dict -}}
{{- range $name, $tenant := .Values.tenants -}}
{{- $_ := set $tenants $name ($tenant | default dict) -}}
{{- end -}}
{{- toYaml $tenants -}}
{{- end -}}

{{/* The value of --tenants. users= is always there, so that the sockets admit other users. */}}
{{- define "expertd.tenantList" -}}
{{- $entries := list -}}
{{- range $name, $tenant := include "expertd.tenants" . | fromYaml -}}
{{- $fields := list (print "name=" $name) -}}
{{- if ne $name "default" -}}
{{- $fields = append $fields (printf "socket=/run/expertd/%s/expertd.sock" $name) -}}
{{- end -}}
{{- if not (hasKey $tenant "users") -}}
{{- $fields = append $fields "users=any" -}}
{{- end -}}
{{- range $key, $value := $tenant -}}
{{- $text := include (eq $key "memory" | ternary "expertd.bytes" "expertd.commas") $value -}}
{{- $fields = append $fields (printf "%s=%s" $key $text) -}}
{{- end -}}
{{- $entries = append $entries (join " " $fields) -}}
{{- end -}}
{{- join "; " $entries -}}
{{- end -}}

{{/* The daemon takes brackets around an IPv4 address too, so these serve both families. */}}
{{- define "expertd.args" -}}
{{- $values := .Values -}}
- --node=$(NODE_NAME)
- --socket=/run/expertd/default/expertd.sock
- {{ include "expertd.tenantList" . | print "--tenants=" | quote }}
- --listen=[$(POD_IP)]:{{ int $values.ports.grpc }}
- --metrics-listen=[$(POD_IP)]:{{ int $values.ports.metrics }}
- --health-listen=[$(POD_IP)]:{{ int $values.ports.health }}
- --peers={{ include "expertd.name" . }}.{{ .Release.Namespace }}.svc
- --grace-period={{ include "expertd.seconds" $values.gracePeriod }}s
- --records-dir=/var/lib/expertd
{{- if eq $values.tls.mode "insecure" }}
- --insecure
{{- else }}
{{- with $values.tls.admins | default list | include "expertd.commas" }}
- {{ print "--admins=" . | include "expertd.literal" }}
{{- end }}
{{- end }}
{{- if $values.gpu.enabled }}
- --require-gpu
- --gpu-path={{ $values.gpu.path }}
{{- end }}
{{- with include "expertd.commas" $values.netDevices }}
- {{ print "--net-devices=" . | include "expertd.literal" }}
{{- end }}
{{- if and $values.rdma.enabled (not $values.rdma.allowTcp) }}
- --require-rdma
{{- end }}
{{- range $key := list "gidIndex" "trafficClass" "serviceLevel" }}
{{- if not (kindIs "invalid" (index $values.rdma $key)) }}
- --{{ kebabcase $key }}={{ index $values.rdma $key | int }}
{{- end }}
{{- end }}
{{- range $values.extraArgs }}
- {{ include "expertd.text" . | include "expertd.literal" }}
{{- end }}
{{- end -}}

{{/* An argument in which Kubernetes expands no $(VARIABLE). */}}
{{- define "expertd.literal" -}}
{{- replace "$" "$$" . | toJson -}}
{{- end -}}

{{/* expertctl reads these too, so it needs no flags in the pod. */}}
{{- define "expertd.env" -}}
- name: NODE_NAME
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- {name: EXPERTD_ADDR, value: "[$(POD_IP)]:{{ int .Values.ports.grpc }}"}
{{- if ne .Values.tls.mode "insecure" }}
- {name: EXPERTD_TLS_CERT, value: /etc/expertd/tls.crt}
- {name: EXPERTD_TLS_KEY, value: /etc/expertd/tls.key}
- {name: EXPERTD_TLS_CA, value: /etc/expertd/ca.crt}
- {name: EXPERTD_TLS_NAME, value: {{ quote .Values.tls.name }}}
{{- end }}
{{- if .Values.gpu.enabled }}
- {name: NVIDIA_VISIBLE_DEVICES, value: all}
{{- end }}
{{- range .Values.extraEnv }}
{{- $variable := deepCopy . }}
{{- if hasKey . "value" }}
{{- $_ := set $variable "value" (include "expertd.text" .value) }}
{{- end }}
- {{ toJson $variable }}
{{- end }}
{{- end -}}

{{- define "expertd.resources" -}}
{{- $mebibytes := div (add (include "expertd.bytes" .Values.sizing.hostWindows) 1048575) 1048576 -}}
{{- $rails := include "expertd.commas" .Values.netDevices | splitList "," | compact | len | default 8 -}}
{{- $pollers := .Values.rdma.enabled | ternary $rails 2 -}}
{{- $pollers = kindIs "invalid" .Values.sizing.pollers | ternary $pollers .Values.sizing.pollers -}}
{{- $requests := dict "cpu" (add1 $pollers) "memory" (printf "%dMi" (add 1024 $mebibytes)) -}}
{{- $resources := dict "requests" $requests -}}
{{- if .Values.rdma.enabled -}}
{{- $_ := set $resources "limits" (deepCopy .Values.rdma.resources) -}}
{{- end -}}
{{- mergeOverwrite $resources (deepCopy .Values.resources) | toYaml -}}
{{- end -}}

{{- define "expertd.nodeSelector" -}}
{{- $gpuNodes := .Values.gpu.enabled | ternary (dict "nvidia.com/gpu.present" "true") dict -}}
{{- .Values.nodeSelector | default $gpuNodes | include "expertd.textMap" -}}
{{- end -}}
