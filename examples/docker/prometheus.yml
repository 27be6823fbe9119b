rule_files: [alerts.yml]
scrape_configs:
  - job_name: proxy
    scrape_interval: 10s
    static_configs:
      - targets: ["proxy:8080"]
