{{- if .Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-attnprep
  labels:
    {{- include "attnprep.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ toJson .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "attnprep.labels" . | nindent 6 }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
{{- $last := sub .Values.gpu.count 1 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-attnprep
  labels:
    {{- include "attnprep.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "attnprep.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.metricsFrom }}
      ports:
        - {port: {{ .Values.monitoring.port }}, endPort: {{ add .Values.monitoring.port $last }}}
    {{- with .Values.engine.ports }}
    - from: {{ toJson $.Values.networkPolicy.engineFrom }}
      ports:
        {{- range . }}
        - {port: {{ int .containerPort }}, protocol: {{ .protocol | default "TCP" }}}
        {{- end }}
    {{- end }}
    {{- with $tcp := include "attnprep.tcpPort" . }}
    {{- $own := dict "podSelector" (dict "matchLabels" (include "attnprep.labels" $ | fromYaml)) }}
    - from: {{ toJson (prepend $.Values.networkPolicy.tcpFrom $own) }}
      ports:
        - {port: {{ $tcp }}, endPort: {{ add $tcp $last }}}
    {{- end }}
{{- end }}
