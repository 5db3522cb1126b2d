{{- if not .Values.poolKeySecret }}
{{- $former := lookup "v1" "Secret" .Release.Namespace (printf "%s-pool" (include "headroom.name" .)) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "headroom.metadata" (list . "pool") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
data:
  key: {{ dig "data" "key" (randBytes 32 | b64enc) $former }}
{{- end }}
