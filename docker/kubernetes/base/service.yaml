apiVersion: v1
kind: Service
metadata:
  name: oodguard
spec:
  ports:
    - name: http
      port: 80
      targetPort: http
