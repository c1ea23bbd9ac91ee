# For Compose. Names are looked up in DNS, so that every container of a scaled service is scraped.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: headrace
    dns_sd_configs:
      - names: [workflowconsumer, workflowrouterconsumer, exporter]
        type: A
        port: 9464
