apiVersion: 1
providers:
  - name: oodguard
    type: file
    options:
      path: /etc/grafana/dashboards
