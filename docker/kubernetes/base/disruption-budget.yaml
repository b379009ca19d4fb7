apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: oodguard
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: oodguard
