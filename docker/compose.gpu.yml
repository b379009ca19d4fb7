# docker compose -f docker-compose.yml -f docker/compose.gpu.yml up --build
# It is a file apart because a GPU reservation stops the container on a host with none.
services:
  oodguard:
    build:
      args:
        EXTRAS: "[cuda]"
    environment:
      OODGUARD_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
