apiVersion: v2
name: narrator
description: vlog-narrator agents, each with its own cameras, and their MQTT broker.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
