apiVersion: 1
providers:
  - {name: omni-serve, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
