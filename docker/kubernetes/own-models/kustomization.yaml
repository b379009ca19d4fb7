# Serves models/shop from a volume that every replica mounts, which swaps need too.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: oodguard
      spec:
        template:
          spec:
            containers:
              - name: oodguard
                env:
                  - {name: OODGUARD_BUNDLE, value: models/shop}
                volumeMounts:
                  - {name: models, mountPath: /app/models, readOnly: true}
            volumes:
              - name: models
                persistentVolumeClaim: {claimName: oodguard-models, readOnly: true}
