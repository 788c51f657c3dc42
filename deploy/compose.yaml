# The agent with its own broker. docs/deploy.md lists the variables, which go in deploy/.env.
name: narrator

x-hardened: &hardened
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  agent:
    <<: *hardened
    build: {context: .., dockerfile: deploy/Dockerfile.cpu}
    init: true
    # Narrations are personal data, and `narrator forget` cannot erase them from Docker's log.
    entrypoint: [sh, -c, 'exec narrator run "$$@" >/dev/null', narrator]
    # WebRTC binds ephemeral UDP ports and advertises the host's addresses as ICE candidates.
    network_mode: host
    environment:
      NARRATOR_SOURCES: ${CAMERA:-}
      NARRATOR_WEB__LISTEN: ${WEB:-127.0.0.1:8080}
      NARRATOR_MQTT__URL: mqtt://127.0.0.1:1883
      NARRATOR_MQTT__USERNAME: narrator
      NARRATOR_MQTT__PASSWORD: ${MQTT_PASSWORD:?choose one and put it in deploy/.env}
      NARRATOR_LOG__FORMAT: json
    volumes:
      - state:/state
      - cache:/cache
      - {type: bind, source: ./bundle, target: /bundle, read_only: true, bind: {create_host_path: false}}
    logging: {driver: local}
    depends_on: [broker]

  broker:
    <<: *hardened
    image: eclipse-mosquitto:2
    user: mosquitto
    command:
      - sh
      - -c
      - >-
        umask 077 && printf '%s\n' "$$MQTT_PASSWORD" "$$MQTT_PASSWORD"
        | mosquitto_passwd -c /tmp/passwords narrator >/dev/null
        && exec mosquitto -c /mosquitto/config/mosquitto.conf
    environment:
      MQTT_PASSWORD: ${MQTT_PASSWORD:?choose one and put it in deploy/.env}
    ports: ["${MQTT_BIND:-127.0.0.1}:1883:1883"]
    volumes:
      - ./chart/mosquitto.conf:/mosquitto/config/mosquitto.conf:ro
      - broker:/mosquitto/data
    logging: {driver: local}

volumes:
  state:
  cache:
  broker:
