{{- with .Values.engine.ports }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-engine
  labels:
    {{- include "attnprep.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.service.annotations }}
spec:
  type: {{ $.Values.service.type }}
  selector:
    {{- include "attnprep.labels" $ | nindent 4 }}
  ports:
    {{- range . }}
    - name: {{ .name | default (print "port-" (int .containerPort)) | quote }}
      port: {{ int .containerPort }}
      protocol: {{ .protocol | default "TCP" }}
    {{- end }}
{{- end }}
{{- /* A client wants one pod's cache, and a StatefulSet's `serviceName` cannot be added later. */}}
{{- with $tcp := include "attnprep.tcpPort" . }}
{{- range $pod := until (int $.Values.replicas) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ $pod }}-attnprep
  labels:
    {{- include "attnprep.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  # The sidecars serve on while the engine restarts.
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: {{ $.Release.Name }}-{{ $pod }}
  ports:
    {{- range $rank := until (int $.Values.gpu.count) }}
    - {name: grpc-{{ $rank }}, port: {{ add $tcp $rank }}, appProtocol: grpc}
    {{- end }}
{{- end }}
{{- end }}
