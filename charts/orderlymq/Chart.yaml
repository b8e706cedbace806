apiVersion: v2
name: orderlymq
description: A broker for strictly ordered messages that accepts Apache RocketMQ's clients, with its operator
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [messaging, ordered, rocketmq, operator]
annotations:
  licenses: Apache-2.0
