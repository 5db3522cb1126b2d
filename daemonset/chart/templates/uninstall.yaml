{{- /* Whoever may patch the DaemonSet is root on every node, so this account lasts only as long as its Job. */ -}}
{{- define "headroom.uninstall.rules" -}}
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [{{ include "headroom.name" . }}-dispatcher]
  verbs: [get, patch]
{{- end }}
{{- $subject := list . "uninstall" }}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{ include "headroom.account" (dict "root" . "component" "uninstall" "annotations" $hook "rules" (include "headroom.uninstall.rules" .)) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "headroom.metadata" $subject | nindent 2 }}
  namespace: {{ .Release.Namespace }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-succeeded,hook-failed") $hook | toJson }}
spec:
  backoffLimit: 1
  template:
    spec:
      {{- include "headroom.pod" $subject | nindent 6 }}
      {{- include "headroom.scheduling" .Values.controller | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: retire
          {{- include "headroom.image" . | nindent 10 }}
          args:
            - retire
            - {{ include "headroom.name" . }}-dispatcher
            - --namespace={{ .Release.Namespace }}
            - --timeout={{ .Values.uninstallTimeout }}
          {{- include "headroom.unprivileged" . | nindent 10 }}
