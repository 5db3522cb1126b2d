{{- define "headroom.scaler.clusterRules" -}}
- {apiGroups: [headroom.internal], resources: [poolscalers], verbs: [list, watch]}
- {apiGroups: [headroom.internal], resources: [poolscalers/status], verbs: [patch]}
- {apiGroups: ["*"], resources: ["*/scale"], verbs: [get, patch]}
- {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [""], resources: [pods], verbs: [list]}
{{- if .Values.scaler.podDeletionCost }}
- {apiGroups: [""], resources: [pods], verbs: [get, watch, patch]}
{{- end }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: {{ toJson .Values.scaler.kubeconfigSecrets }}
  verbs: [get]
{{- end }}
{{- define "headroom.scaler.rules" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "headroom.name" . }}-scaler]
  verbs: [get, update, patch]
{{- end }}
{{- if .Values.scaler.enabled }}
{{- $subject := list . "scaler" }}
{{ include "headroom.account" (dict "root" . "component" "scaler" "clusterRules" (include "headroom.scaler.clusterRules" .) "rules" (include "headroom.scaler.rules" .)) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headroom.metadata" $subject | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.scaler.replicas }}
  selector:
    matchLabels: {{- include "headroom.selector" $subject | nindent 6 }}
  template:
    metadata:
      labels: {{- include "headroom.selector" $subject | nindent 8 }}
    spec:
      {{- include "headroom.pod" $subject | nindent 6 }}
      {{- include "headroom.scheduling" .Values.scaler | nindent 6 }}
      {{- include "headroom.awayFromTheEdge" . | nindent 6 }}
      containers:
        - name: scaler
          {{- include "headroom.image" . | nindent 10 }}
          args:
            - scaler
            - --namespace={{ .Release.Namespace }}
            - --lease={{ include "headroom.name" . }}-scaler
            - --log-format={{ .Values.logFormat }}
            - --log-level={{ .Values.logLevel }}
            {{- if .Values.scaler.podDeletionCost }}
            - --dispatchers={{ include "headroom.dispatchers" . }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.scaler.resources }}
          {{- include "headroom.unprivileged" . | nindent 10 }}
{{- end }}
