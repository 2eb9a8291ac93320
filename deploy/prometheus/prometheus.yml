global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

# Docker's DNS answers a service's name with all its replicas. The dashboard and the alerts rely on these job names.
scrape_configs:
  - job_name: tokenizer
    dns_sd_configs:
      - { names: [tokenizer], type: A, port: 8000, refresh_interval: 5s }
  - job_name: prefill
    dns_sd_configs:
      - { names: [prefill], type: A, port: 8000, refresh_interval: 5s }
  - job_name: decode
    dns_sd_configs:
      - { names: [decode], type: A, port: 8000, refresh_interval: 5s }
  - job_name: cache-store
    dns_sd_configs:
      - { names: [cache-store], type: A, port: 8000, refresh_interval: 5s }
