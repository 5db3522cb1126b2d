apiVersion: v2
name: headroom
description: An XDP load balancer that places long, heavy sessions where there is room
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
