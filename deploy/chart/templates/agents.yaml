{{- if not .Values.agents }}{{ fail "No agents are defined. Set agents.NAME.cameras, as values.yaml shows." }}{{ end }}
{{- include "narrator.rejectPassword" (dict "url" .Values.broker.url "path" "broker.url") }}
{{- $brokerName := include "narrator.name" (dict "root" . "component" "broker") }}
{{- $mqtt := dict "url" (.Values.broker.url | default (printf "mqtt://%s:1883" $brokerName)) }}
{{- with .Values.broker.username }}{{ $_ := set $mqtt "username" . }}{{ end }}

{{- range $name, $overrides := .Values.agents }}
{{- $agent := mergeOverwrite (deepCopy $.Values.agentDefaults) $overrides }}
{{- $context := dict "root" $ "component" (printf "agent-%s" $name) "storage" $agent.storage "userId" 10001 }}
{{- if or (dig "mqtt" "password" "" $agent.settings) (dig "web" "token" "" $agent.settings) }}
{{- fail (printf "The settings of %s contain mqtt.password or web.token. Remove it: a ConfigMap is not secret." $name) }}
{{- end }}

{{- $sources := list }}
{{- $secretKeys := list }}
{{- $ports := dict "web" (dict "port" $agent.webPort "protocol" "TCP") }}
{{- range $camera, $url := $agent.cameras }}
  {{- include "narrator.rejectPassword" (dict "url" $url "path" (printf "agents.%s.cameras.%s" $name $camera)) }}
  {{- $sources = append $sources (printf "%s=%s" $camera $url) }}
  {{- range regexFindAll "\\$\\{\\w+\\}" $url -1 }}{{ $secretKeys = append $secretKeys (trimAll "${}" .) }}{{ end }}
  {{- with regexFind "^(rtmp\\+listen|udp|whip)://[^/?]*" $url }}
    {{- $port := regexFind ":\\d+$" . | trimPrefix ":" | default 1935 | int }}
    {{- $protocol := ternary "UDP" "TCP" (hasPrefix "udp" .) }}
    {{- if or (eq $protocol "UDP") (ne $port (int $agent.webPort)) }}
      {{- $_ := set $ports (printf "%s-%d" (lower $protocol) $port) (dict "port" $port "protocol" $protocol) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $web := dict "listen" (printf "0.0.0.0:%d" (int $agent.webPort)) }}
{{- $settings := mergeOverwrite (dict "log" (dict "format" "json") "web" (dict "https" true)) $agent.settings }}
{{- $settings = mergeOverwrite $settings (dict "name" $name "sources" $sources "mqtt" (deepCopy $mqtt) "web" $web) }}
{{- $scheme := ternary "HTTPS" "HTTP" $settings.web.https }}
{{- $resources := $agent.resources }}
{{- if $agent.gpuCount }}
  {{- $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" $agent.gpuCount)) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "narrator.metadata" $context | nindent 2 }}
data:
  narrator.toml: {{ toToml $settings | toJson }}
---
{{ include "narrator.volumeClaim" $context }}
---
apiVersion: v1
kind: Service
metadata: {{- include "narrator.metadata" $context | nindent 2 }}
spec:
  type: {{ $agent.serviceType }}
  selector: {{- include "narrator.selectorLabels" $context | nindent 4 }}
  ports:
    {{- range $portName, $port := $ports }}
    - {name: {{ $portName }}, port: {{ $port.port }}, protocol: {{ $port.protocol }}}
    {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "narrator.metadata" $context | nindent 2 }}
spec:
  # Two pods would narrate the same cameras, and compete for the state directory and the GPU.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "narrator.selectorLabels" $context | nindent 6 }}
  template:
    metadata:
      labels: {{- include "narrator.selectorLabels" $context | nindent 8 }}
      annotations:
        checksum/settings: {{ toToml $settings | sha256sum | quote }}
    spec:
      {{- include "narrator.podSecurity" $context | nindent 6 }}
      # The pause container becomes PID 1, and reaps orphaned worker processes.
      shareProcessNamespace: true
      nodeSelector: {{ toJson $agent.nodeSelector }}
      tolerations: {{ toJson $agent.tolerations }}
      {{- if and $agent.gpuCount $agent.gpuRuntimeClass }}
      runtimeClassName: {{ quote $agent.gpuRuntimeClass }}
      {{- end }}
      {{- if $agent.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      containers:
        - name: agent
          image: {{ ternary $.Values.images.cpu $.Values.images.gpu (empty $agent.gpuCount) | quote }}
          # Narrations are personal data, and `narrator forget` cannot erase them from the pod's log.
          command: [sh, -c, exec narrator run >/dev/null]
          env:
            - {name: NARRATOR_CONFIG, value: /config/narrator.toml}
            # These override the image's variables, which in turn would override the settings file.
            - {name: NARRATOR_STATE_DIR, value: /data/state}
            - {name: NARRATOR_CACHE_DIR, value: /data/cache}
            - {name: NARRATOR_MODEL__BUNDLE, value: /bundle}
            - name: NARRATOR_MODEL__DEVICE
              value: {{ dig "model" "device" (ternary "cpu" "cuda" (empty $agent.gpuCount)) $settings | quote }}
            - {name: HF_HOME, value: /data/cache/hub}
            - {name: CUDA_CACHE_PATH, value: /data/cache/cuda}
            {{- if $mqtt.username }}
            {{- include "narrator.secretVariable" (dict "root" $ "name" "NARRATOR_MQTT__PASSWORD" "key" "MQTT_PASSWORD") | nindent 12 }}
            {{- end }}
            {{- range uniq $secretKeys }}
            {{- include "narrator.secretVariable" (dict "root" $ "name" . "key" .) | nindent 12 }}
            {{- end }}
          ports:
            {{- range $portName, $port := $ports }}
            - {name: {{ $portName }}, containerPort: {{ $port.port }}, protocol: {{ $port.protocol }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: web, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: web, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: web, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          {{- include "narrator.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: bundle, mountPath: /bundle, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: {{ include "narrator.name" $context }}}}
        - name: bundle
          {{- if $agent.bundle.claimName }}
          persistentVolumeClaim: {claimName: {{ quote $agent.bundle.claimName }}, readOnly: true}
          {{- else }}
          hostPath: {path: {{ quote $agent.bundle.hostPath }}, type: Directory}
          {{- end }}
        - {name: data, persistentVolumeClaim: {claimName: {{ include "narrator.name" $context }}}}
        - {name: tmp, emptyDir: {}}
{{- end }}
