{{- /* Templates, since Helm never upgrades what is in crds/. */ -}}
{{- if .Values.installCRDs }}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
---
{{ $.Files.Get $path }}
{{- end }}
---
# Whoever may edit a namespace's Services may edit its policies and scalers.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "headroom.name" . }}-edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - apiGroups: [headroom.internal]
    resources: [dispatchpolicies, poolscalers, poolscalers/scale]
    verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "headroom.name" . }}-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - apiGroups: [headroom.internal]
    resources: [dispatchpolicies, poolscalers, poolscalers/scale]
    verbs: [get, list, watch]
{{- end }}
