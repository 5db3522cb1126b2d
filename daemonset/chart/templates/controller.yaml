{{- define "headroom.controller.clusterRules" -}}
- {apiGroups: [""], resources: [services, nodes], verbs: [list, watch]}
- {apiGroups: [""], resources: [services/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [headroom.internal], resources: [dispatchpolicies, addresspools], verbs: [list, watch]}
- {apiGroups: [headroom.internal], resources: [dispatchpolicies/status, addresspools/status], verbs: [patch]}
- {apiGroups: [network.openyurt.io], resources: [poolservices], verbs: [list, watch]}
- {apiGroups: [network.openyurt.io], resources: [poolservices/status], verbs: [patch]}
{{- end }}
{{- define "headroom.controller.rules" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "headroom.name" . }}]
  verbs: [get, update, patch]
{{- end }}
{{- $subject := list . "controller" }}
{{ include "headroom.account" (dict "root" . "component" "controller" "clusterRules" (include "headroom.controller.clusterRules" .) "rules" (include "headroom.controller.rules" .)) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headroom.metadata" $subject | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: {{- include "headroom.selector" $subject | nindent 6 }}
  template:
    metadata:
      labels: {{- include "headroom.selector" $subject | nindent 8 }}
    spec:
      {{- include "headroom.pod" $subject | nindent 6 }}
      {{- include "headroom.scheduling" .Values.controller | nindent 6 }}
      {{- include "headroom.awayFromTheEdge" . | nindent 6 }}
      containers:
        - name: controller
          {{- include "headroom.image" . | nindent 10 }}
          args:
            - controller
            {{- include "headroom.args" . | nindent 12 }}
            - --lease={{ include "headroom.name" . }}
            {{- with .Values.addresses }}
            - {{ printf "--addresses=%s" (join "," .) | quote }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.controller.resources }}
          {{- include "headroom.unprivileged" . | nindent 10 }}
