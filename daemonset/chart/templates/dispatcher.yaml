{{- define "headroom.dispatcher.rules" -}}
- {apiGroups: [""], resources: [services, nodes, pods], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
- {apiGroups: [headroom.internal], resources: [dispatchpolicies, addresspools], verbs: [list, watch]}
{{- end }}
{{- $name := include "headroom.name" . }}
{{- $subject := list . "dispatcher" }}
{{- $values := .Values.dispatcher }}
{{- $settings := merge (dict "pool" (dict "keyFile" "/etc/headroom/pool.key")) $values.settings | toYaml }}
{{- $appArmorIsField := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{ include "headroom.account" (dict "root" . "component" "dispatcher" "clusterRules" (include "headroom.dispatcher.rules" .)) }}
---
# A Secret, since `fencing` may hold one.
apiVersion: v1
kind: Secret
metadata:
  {{- include "headroom.metadata" $subject | nindent 2 }}
  namespace: {{ .Release.Namespace }}
data:
  settings.yaml: {{ b64enc $settings }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "headroom.metadata" $subject | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {{- include "headroom.selector" $subject | nindent 6 }}
  template:
    metadata:
      labels: {{- include "headroom.selector" $subject | nindent 8 }}
      annotations:
        checksum/settings: {{ sha256sum $settings }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ $values.metricsPort | quote }}
        {{- if not $appArmorIsField }}
        container.apparmor.security.beta.kubernetes.io/dispatcher: unconfined
        {{- end }}
    spec:
      {{- include "headroom.pod" $subject | nindent 6 }}
      {{- include "headroom.scheduling" $values | nindent 6 }}
      {{- with $values.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      hostNetwork: true
      hostPID: true  # GPU drivers name processes by the host's PIDs
      containers:
        - name: dispatcher
          {{- include "headroom.image" . | nindent 10 }}
          args:
            - run
            - --kubernetes
            {{- include "headroom.args" . | nindent 12 }}
            - --peer-selector={{ include "headroom.dispatchers" . }}
            - --settings=/etc/headroom/settings.yaml
            - --metrics=[$(NODE_ADDRESS)]:{{ $values.metricsPort }}
            {{- if $values.sitesSecret }}
            - --listen=[$(NODE_ADDRESS)]:{{ $values.sitesPort }}
            - --tokens=/etc/headroom-sites/tokens.yaml
            - --tls-cert=/etc/headroom-sites/tls.crt
            - --tls-key=/etc/headroom-sites/tls.key
            {{- end }}
          env:
            - {name: HEADROOM_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: HEADROOM_STATE_DIR, value: /var/lib/headroom}
            - {name: HEADROOM_PIN_DIR, value: /sys/fs/bpf/{{ $name }}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: metrics, containerPort: {{ $values.metricsPort }}}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson $values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $values.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: {{ toJson $values.capabilities }}}
            {{- end }}
            # The default profiles forbid writing to /sys/fs/bpf.
            seLinuxOptions: {type: spc_t}
            {{- if $appArmorIsField }}
            appArmorProfile: {type: Unconfined}
            {{- end }}
          volumeMounts:
            - {name: settings, mountPath: /etc/headroom, readOnly: true}
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/headroom}
            - {name: run, mountPath: /run/headroom}
            - {name: tmp, mountPath: /tmp}
            {{- if $values.sitesSecret }}
            - {name: sites, mountPath: /etc/headroom-sites, readOnly: true}
            {{- end }}
      volumes:
        - name: settings
          projected:
            defaultMode: 0400
            sources:
              - secret: {name: {{ $name }}-dispatcher}
              - secret:
                  name: {{ .Values.poolKeySecret | default (printf "%s-pool" $name) }}
                  items: [{key: key, path: pool.key}]
        - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: pod-resources, hostPath: {path: {{ $values.kubeletDir }}/pod-resources, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/{{ $name }}, type: DirectoryOrCreate}}
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- with $values.sitesSecret }}
        - {name: sites, secret: {secretName: {{ quote . }}, defaultMode: 0400}}
        {{- end }}
