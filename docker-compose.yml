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

volumes:
  state:
  prometheus:
