{{- define "headroom.name" -}}
{{ contains "headroom" .Release.Name | ternary .Release.Name (printf "%s-headroom" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{/* Those below take (list $ COMPONENT). */}}

{{- define "headroom.selector" -}}
app.kubernetes.io/name: headroom
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "headroom.metadata" -}}
name: {{ include "headroom.name" (first .) }}-{{ last . }}
labels:
  {{- include "headroom.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
{{- end }}

{{- define "headroom.pod" -}}
serviceAccountName: {{ include "headroom.name" (first .) }}-{{ last . }}
# A Service's variables could pass for options: HEADROOM_<NAME>.
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.image.pullSecrets }}
{{- end }}

{{/* An account, with `clusterRules` everywhere and `rules` in our namespace. */}}
{{- define "headroom.account" -}}
{{- $subject := list .root .component }}
{{- $name := printf "%s-%s" (include "headroom.name" .root) .component }}
{{- $namespace := .root.Release.Namespace }}
{{- $annotations := .annotations | default dict | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "headroom.metadata" $subject | nindent 2 }}
  namespace: {{ $namespace }}
  annotations: {{ $annotations }}
{{- range $kind, $rules := dict "ClusterRole" .clusterRules "Role" .rules }}
{{- if $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- include "headroom.metadata" $subject | nindent 2 }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  annotations: {{ $annotations }}
rules: {{- $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include "headroom.metadata" $subject | nindent 2 }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  annotations: {{ $annotations }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}]
{{- end }}
{{- end }}
{{- end }}

{{/* Those below take $. */}}

{{- define "headroom.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "headroom.args" -}}
{{- with .Values.lbClass -}}
- --lb-class={{ . }}
{{ end -}}
- --pool-label={{ .Values.poolLabel }}
- --namespace={{ .Release.Namespace }}
- --log-format={{ .Values.logFormat }}
- --log-level={{ .Values.logLevel }}
{{- end }}

{{- define "headroom.dispatchers" -}}
app.kubernetes.io/name=headroom,app.kubernetes.io/instance={{ .Release.Name }},app.kubernetes.io/component=dispatcher
{{- end }}

{{- define "headroom.awayFromTheEdge" -}}
affinity:
  nodeAffinity:
    # Behind OpenYurt's yurthub, writes fail unnoticed while the site is cut off.
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        preference:
          matchExpressions:
            - {key: openyurt.io/is-edge-worker, operator: NotIn, values: ["true"]}
{{- end }}

{{- define "headroom.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes .Values.dispatcher, .Values.controller or .Values.scaler. */}}
{{- define "headroom.scheduling" -}}
priorityClassName: {{ .priorityClassName | quote }}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
{{- end }}
