apiVersion: v2
name: partywall
description: Partywall's gateways, their stores, a private replica, and the network policies that keep tenants off them.
version: 0.2.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"  # For a preStop hook that sleeps.
