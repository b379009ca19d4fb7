global:
  scrape_interval: 5s

scrape_configs:
  - job_name: oodguard
    static_configs:
      - targets: ["oodguard:8000"]
