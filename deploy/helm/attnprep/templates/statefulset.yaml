{{- /* Kubernetes would refuse this only after Helm has changed the release's other objects. */}}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace .Release.Name }}
{{- $was := "" }}
{{- range .spec.volumeClaimTemplates }}
{{- $was = print .spec.resources.requests.storage " " (.spec.storageClassName | default "") }}
{{- end }}
{{- $snapshots := $.Values.snapshots }}
{{- $size := dig "metadata" "annotations" "attnprep/snapshot-size" "" . }}
{{- $is := print $snapshots.size " " $snapshots.storageClassName }}
{{- if $size }}
{{- $was = regexReplaceAll "^[^ ]*" $was $size }}
{{- end }}
{{- if ne $was (ternary $is "" $snapshots.enabled) }}
{{- fail (printf "Kubernetes cannot change the `snapshots` of a StatefulSet. Run `kubectl delete statefulset %s --cascade=orphan`, which leaves its pods and volumes, and upgrade again" $.Release.Name) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "attnprep.labels" . | nindent 4 }}
  annotations:
    {{- /* As it was given: Kubernetes stores 1024Gi as 1Ti. */}}
    attnprep/snapshot-size: {{ ternary .Values.snapshots.size "" .Values.snapshots.enabled | quote }}
spec:
  replicas: {{ .Values.replicas }}
  podManagementPolicy: Parallel
  updateStrategy: {type: {{ .Values.updateStrategy | default "RollingUpdate" }}}
  selector:
    matchLabels:
      {{- include "attnprep.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "attnprep.labels" . | nindent 8 }}
      annotations:
        {{- $own := dict "kubectl.kubernetes.io/default-container" (.Values.engine.name | default "engine") }}
        {{- toYaml (merge (dict) .Values.podAnnotations $own) | nindent 8 }}
    spec:
      # CUDA IPC fails between two processes that are both PID 1.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: {{ include "attnprep.gracePeriod" . }}
      {{- range $name, $value := pick .Values "serviceAccountName" "priorityClassName" "runtimeClassName" "affinity" }}
      {{- if $value }}
      {{ $name }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      # Every container gets all of the claim's GPUs, so that they number them alike.
      resourceClaims:
        - name: gpus
          resourceClaimTemplateName: {{ include "attnprep.claimName" . }}
      initContainers:
        {{- range $rank := until (int .Values.gpu.count) }}
        {{- if $.Values.durable }}
        - {{ include "attnprep.keeper" (dict "root" $ "rank" $rank) | indent 10 | trim }}
        {{- end }}
        - {{ include "attnprep.sidecar" (dict "root" $ "rank" $rank) | indent 10 | trim }}
        {{- end }}
      containers:
        - {{ include "attnprep.engine" . | indent 10 | trim }}
      volumes:
        - name: attnprep-sockets
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: attnprep-shm
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.shmSize | quote }}}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- if .Values.snapshots.enabled }}
  volumeClaimTemplates:
    - metadata:
        name: attnprep-snapshots
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.snapshots.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.snapshots.size | quote }}
  {{- end }}
