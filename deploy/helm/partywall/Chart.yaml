apiVersion: v2
name: partywall
description: Partywall's gateway, its store, and the network policies that keep tenants off the engines.
version: 0.1.0
appVersion: 0.1.0
