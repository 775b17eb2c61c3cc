apiVersion: v2
name: tokenwire
description: Gateways, a group of workers for each model, and Flower, on a Redis of your own
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
