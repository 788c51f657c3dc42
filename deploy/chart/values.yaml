# One Deployment for each key, which is also the agent's name in MQTT topics. Any key of agentDefaults may be repeated.
#   agents:
#     workshop:
#       gpuCount: 1
#       cameras:
#         bench: rtsp://admin:${BENCH_PASSWORD}@192.168.1.20/stream
agents: {}

# An existing Secret with MQTT_PASSWORD, and one key for each ${NAME} in a camera's URL.
secretName: narrator

images:
  cpu: narrator:cpu
  gpu: narrator:cuda
  broker: eclipse-mosquitto:2
imagePullSecrets: []

agentDefaults:
  # The tables of a settings file, such as {per_clip: true, capture: {frames_per_clip: 4}}.
  settings: {}
  # With 1, the agent uses images.gpu and gpuRuntimeClass, and a GPU failure is an error.
  gpuCount: 0
  gpuRuntimeClass: nvidia
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  # The output of `narrator export`: a directory on the node, or a PersistentVolumeClaim if claimName is set.
  bundle: {hostPath: /opt/narrator/bundle, claimName: ""}
  # The volume of the state and cache directories. An empty className selects the cluster's default.
  storage: {size: 5Gi, className: ""}
  webPort: 8443
  # The Service has webPort, and the port of each rtmp+listen, udp and whip camera.
  serviceType: ClusterIP
  # WebRTC cameras need this, because they advertise the host's addresses as ICE candidates.
  hostNetwork: false

broker:
  # The URL of an existing broker. If it is empty, the chart deploys Mosquitto.
  url: ""
  # With an existing broker, an empty username connects anonymously.
  username: narrator
  serviceType: ClusterIP
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  nodeSelector: {}
  storage: {size: 1Gi, className: ""}
