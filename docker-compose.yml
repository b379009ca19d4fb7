services:
  oodguard:
    build:
      context: .
      dockerfile: docker/Dockerfile
    environment:
      # A shipped bundle's name, or models/NAME for one of your own.
      OODGUARD_BUNDLE: ${OODGUARD_BUNDLE:-clothing}
      # Left empty, a token is generated into the state volume.
      OODGUARD_ADMIN_TOKEN: ${OODGUARD_ADMIN_TOKEN:-}
      OODGUARD_API_KEY: ${OODGUARD_API_KEY:-}
      # The port is published on loopback only; Prometheus calls the service by its name.
      OODGUARD_ALLOWED_HOSTS: oodguard,${OODGUARD_ALLOWED_HOSTS:-}
      OODGUARD_WORKERS: ${OODGUARD_WORKERS:-auto}
      OODGUARD_REVIEW: ${OODGUARD_REVIEW:-false}
    ports:
      - "127.0.0.1:${OODGUARD_PORT:-8000}:8000"
    volumes:
      - ./models:/app/models:ro
      - state:/state
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - "127.0.0.1:9090:9090"
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # There is no account, and so no password: whoever reaches the port may look, and no more.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/oodguard.json
      # Nothing leaves the machine.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    ports:
      - "127.0.0.1:3000:3000"
    volumes:
      - ./docker/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./docker/grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped

volumes:
  state:
  prometheus:
