{{- if not .Values.broker.url }}
{{- $broker := .Values.broker }}
{{- $context := dict "root" . "component" "broker" "storage" $broker.storage "userId" 1883 }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "narrator.metadata" $context | nindent 2 }}
data:
  mosquitto.conf: {{ .Files.Get "mosquitto.conf" | toJson }}
---
{{ include "narrator.volumeClaim" $context }}
---
apiVersion: v1
kind: Service
metadata: {{- include "narrator.metadata" $context | nindent 2 }}
spec:
  type: {{ $broker.serviceType }}
  selector: {{- include "narrator.selectorLabels" $context | nindent 4 }}
  ports:
    - {name: mqtt, port: 1883}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "narrator.metadata" $context | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "narrator.selectorLabels" $context | nindent 6 }}
  template:
    metadata:
      labels: {{- include "narrator.selectorLabels" $context | nindent 8 }}
      annotations:
        checksum/settings: {{ .Files.Get "mosquitto.conf" | sha256sum | quote }}
    spec:
      {{- include "narrator.podSecurity" $context | nindent 6 }}
      nodeSelector: {{ toJson $broker.nodeSelector }}
      containers:
        - name: broker
          image: {{ quote .Values.images.broker }}
          command:
            - sh
            - -c
            - >-
              umask 077 && rm -f /tmp/passwords && printf '%s\n' "$MQTT_PASSWORD" "$MQTT_PASSWORD"
              | mosquitto_passwd -c /tmp/passwords "$MQTT_USERNAME" >/dev/null
              && exec mosquitto -c /mosquitto/config/mosquitto.conf
          env:
            - name: MQTT_USERNAME
              value: {{ required "broker.username is required unless broker.url is set." $broker.username | quote }}
            {{- include "narrator.secretVariable" (dict "root" . "name" "MQTT_PASSWORD" "key" "MQTT_PASSWORD") | nindent 12 }}
          ports:
            - {name: mqtt, containerPort: 1883}
          livenessProbe:
            tcpSocket: {port: mqtt}
            periodSeconds: 30
          readinessProbe:
            tcpSocket: {port: mqtt}
          resources: {{ toJson $broker.resources }}
          {{- include "narrator.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /mosquitto/config, readOnly: true}
            - {name: data, mountPath: /mosquitto/data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: {{ include "narrator.name" $context }}}}
        - {name: data, persistentVolumeClaim: {claimName: {{ include "narrator.name" $context }}}}
        - {name: tmp, emptyDir: {}}
{{- end }}
