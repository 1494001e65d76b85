global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: omni-serve
    static_configs:
      - targets: ["omni-serve:8000"]
