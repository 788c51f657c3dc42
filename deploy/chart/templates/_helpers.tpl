{{/* Unless stated, each template takes a dict of `root` (the chart's context) and `component` (the name's suffix). */}}

{{- define "narrator.name" -}}
{{- $name := printf "%s-%s" .root.Release.Name .component -}}
{{- if gt (len $name) 63 }}{{ fail (printf "%s is over 63 characters. Shorten the release's or the agent's name." $name) }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "narrator.selectorLabels" -}}
app.kubernetes.io/name: {{ .root.Chart.Name }}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "narrator.metadata" -}}
name: {{ include "narrator.name" . }}
labels:
  {{- include "narrator.selectorLabels" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
{{- end }}

{{/* Also takes `storage`. The claim outlives the release, so an uninstall or a renamed agent deletes no data. */}}
{{- define "narrator.volumeClaim" -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "narrator.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .storage.size }}
{{- end }}

{{/* Also takes `userId`. With the next template, it meets the "restricted" Pod Security Standard. */}}
{{- define "narrator.podSecurity" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .root.Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ .userId }}
  runAsGroup: {{ .userId }}
  fsGroup: {{ .userId }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes nothing. */}}
{{- define "narrator.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes `root`, the variable's `name` and the Secret's `key`. */}}
{{- define "narrator.secretVariable" -}}
- name: {{ quote .name }}
  valueFrom:
    secretKeyRef: {name: {{ quote .root.Values.secretName }}, key: {{ quote .key }}}
{{- end }}

{{/* Takes a URL as `url` and its key in the values as `path`. Fails if it has a password that is not a variable. */}}
{{- define "narrator.rejectPassword" -}}
{{- if and (regexMatch "://[^/:]*:[^/]+@" .url) (not (regexMatch "://[^/:]*:\\$\\{\\w+\\}@" .url)) -}}
{{- fail (printf "%s contains a password. Move it to the Secret, as docs/kubernetes.md describes." .path) -}}
{{- end -}}
{{- end }}
