# Build the image with --build-arg EXTRAS=[cuda].
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - name: oodguard
    newTag: 0.1.0-cuda
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: oodguard
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: oodguard
                env:
                  - {name: OODGUARD_DEVICE, value: cuda}
                resources:
                  # Decoding stays on the CPU.
                  requests: {cpu: "4", memory: 3Gi}
                  limits: {cpu: "4", memory: 6Gi, nvidia.com/gpu: "1"}
