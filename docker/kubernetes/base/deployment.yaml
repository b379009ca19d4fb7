apiVersion: apps/v1
kind: Deployment
metadata:
  name: oodguard
spec:
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Else the Service sets OODGUARD_PORT to tcp://..., which the server reads as its port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # 5 s of lingering, and 25 s for the requests under way.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: oodguard
      containers:
        - name: oodguard
          image: oodguard:0.1.0
          ports:
            - name: http
              containerPort: 8000
          env:
            - name: OODGUARD_STATE
              valueFrom:
                secretKeyRef: {name: oodguard, key: state-url}
            - name: OODGUARD_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: oodguard, key: admin-token}
            - name: OODGUARD_API_KEY
              valueFrom:
                secretKeyRef: {name: oodguard, key: api-key, optional: true}
            # Requests keep coming until every node has heard that the pod is going.
            - name: OODGUARD_LINGER_SECONDS
              value: "5"
            - name: OODGUARD_UPLOAD_BUDGET_MB
              value: "256"
          resources:
            requests: {cpu: "1", memory: 768Mi}
            # The server sizes its threads and workers by these limits.
            limits: {cpu: "2", memory: 2Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
