{{- define "attnprep.labels" -}}
app.kubernetes.io/name: attnprep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "attnprep.monitoringLabels" -}}
{{ include "attnprep.labels" . }}
{{- with .Values.monitoring.labels }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* What the engine and every sidecar mount. */}}
{{- define "attnprep.sharedMounts" -}}
- {name: attnprep-sockets, mountPath: /run/attnprep}
- {name: attnprep-shm, mountPath: /dev/shm}
{{- end }}

{{/* An argument, with its dollar signs kept from Kubernetes' expansion of $(NAME). */}}
{{- define "attnprep.argument" -}}
{{ . | replace "$" "$$" | toJson }}
{{- end }}

{{/* Sidecar 0's TCP port, or nothing. */}}
{{- define "attnprep.tcpPort" -}}
{{ regexFind "[0-9]+$" (.Values.flags.tcp_address | default "") }}
{{- end }}

{{- define "attnprep.gracePeriod" -}}
{{- $stop := .Values.stopSeconds -}}
{{- $each := add $stop.drain (ternary $stop.snapshot 0 .Values.snapshots.enabled) -}}
{{- $given := .Values.terminationGracePeriodSeconds -}}
{{ ternary (max 300 (add $stop.engine (mul .Values.gpu.count $each))) (int $given) (kindIs "invalid" $given) }}
{{- end }}

{{/* This and the next take the chart's context as `root`, and the GPU's number as `rank`. */}}
{{- define "attnprep.keeper" -}}
name: keeper-{{ .rank }}
image: {{ .root.Values.image | quote }}
restartPolicy: Always
command: [attnprep-keeper, "unix:/run/attnprep/gpu{{ .rank }}.sock.keeper"]
resources:
  requests: {cpu: 10m, memory: 32Mi}
  limits: {memory: 128Mi}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: attnprep-sockets, mountPath: /run/attnprep}
{{- end }}

{{- define "attnprep.sidecar" -}}
{{- $values := .root.Values -}}
{{- $port := add $values.monitoring.port .rank -}}
{{- $tcp := include "attnprep.tcpPort" .root -}}
name: attnprep-{{ .rank }}
image: {{ required "set `image` to the image built from deploy/Dockerfile" $values.image | quote }}
restartPolicy: Always
args:
  - serve
  - --device=cuda
  - --gpu={{ .rank }}
  - {{ print "--metrics_address=" $values.monitoring.host ":" $port | quote }}
  {{- if $tcp }}
  - {{ print "--tcp_address=" (trimSuffix $tcp $values.flags.tcp_address) (add $tcp .rank) | quote }}
  {{- end }}
  {{- if $values.durable }}
  - --keeper=unix:/run/attnprep/gpu{{ .rank }}.sock.keeper
  {{- end }}
  {{- with $values.caches }}
  - {{ include "attnprep.argument" (print "--caches=" (toJson .)) }}
  {{- end }}
  {{- if $values.snapshots.enabled }}
  - --snapshot_dir=/var/lib/attnprep/gpu{{ .rank }}
  {{- end }}
  {{- range $name, $value := omit $values.flags "tcp_address" }}
  {{- /* toJson keeps a large number from being written with an exponent. */}}
  - {{ include "attnprep.argument" (print "--" $name "=" (ternary $value (toJson $value) (kindIs "string" $value))) }}
  {{- end }}
env:
  - {name: ATTNPREP_ADDRESS, value: "unix:/run/attnprep/gpu{{ .rank }}.sock"}
ports:
  - {name: metrics-{{ .rank }}, containerPort: {{ $port }}}
  {{- if $tcp }}
  - {name: grpc-{{ .rank }}, containerPort: {{ add $tcp .rank }}}
  {{- end }}
startupProbe:
  exec: {command: [attnprep, ready]}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div $values.startupSeconds 2 }}
readinessProbe:
  exec: {command: [attnprep, ready]}
  periodSeconds: 5
  timeoutSeconds: 5
{{- /* A restart can lose the cache, so only two minutes of silence bring one. */}}
livenessProbe:
  # With --undefok, an upgrade that keeps an older image does not fail the probe.
  exec: {command: [attnprep, ready, --or_drained, --undefok=or_drained]}
  periodSeconds: 20
  timeoutSeconds: 5
  failureThreshold: 6
resources:
  {{- toYaml (merge (dict "claims" (list (dict "name" "gpus"))) $values.resources) | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  {{- include "attnprep.sharedMounts" . | nindent 2 }}
  {{- if $values.snapshots.enabled }}
  - {name: attnprep-snapshots, mountPath: /var/lib/attnprep}
  {{- end }}
  {{- with $values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "attnprep.engine" -}}
{{- $engine := .Values.engine -}}
{{- $resources := $engine.resources | default dict -}}
{{- $claims := append ($resources.claims | default list) (dict "name" "gpus") -}}
{{- $_ := required "set `engine.image` to your engine's image" $engine.image -}}
{{ toYaml (merge (omit $engine "env" "resources" "volumeMounts") (dict "name" "engine")) }}
env:
  - {name: ATTNPREP_ADDRESS, value: "unix:/run/attnprep/gpu0.sock"}
  - {name: ATTNPREP_SOCKET_DIR, value: /run/attnprep}
  {{- with $engine.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
resources:
  {{- toYaml (merge (dict "claims" $claims) $resources) | nindent 2 }}
volumeMounts:
  {{- include "attnprep.sharedMounts" . | nindent 2 }}
  {{- with $engine.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "attnprep.claimName" -}}
{{ .Release.Name }}-gpus-{{ toJson .Values.gpu | sha256sum | trunc 8 }}
{{- end }}
