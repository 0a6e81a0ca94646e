apiVersion: v2
name: static-egress
description: Fixed outbound IP addresses for Kubernetes pods on Azure
type: application
version: 0.1.0
appVersion: 0.1.0
# For ServiceCIDRs, and the CIDR functions of CEL.
kubeVersion: ">=1.33.0-0"
annotations:
  licenses: Apache-2.0
