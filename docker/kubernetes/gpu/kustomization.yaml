# Build the image with --build-arg EXTRAS=[cuda].
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  # A pattern, so that it still matches once the base names a registry.
  - name: (.*/)?oodguard
    newTag: 0.1.0-cuda
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: oodguard
      spec:
        # Stop a pod before starting its successor, since there may be no spare GPU.
        strategy:
          rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: oodguard
                env:
                  - {name: OODGUARD_DEVICE, value: cuda}
                  # GKE mounts the driver's libraries here.
                  - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
                resources:
                  # Decoding stays on the CPU.
                  requests: {cpu: "4", memory: 3Gi}
                  limits: {cpu: "4", memory: 6Gi, nvidia.com/gpu: "1"}
