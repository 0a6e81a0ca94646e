apiVersion: egressgateway.kubernetes.azure.com/v1alpha1
kind: StaticGatewayConfiguration
metadata:
  name: partner
spec:
  gatewayNodepoolName: gwpool
