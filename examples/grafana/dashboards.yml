apiVersion: 1
providers:
  - {name: proxy, type: file, options: {path: /var/lib/grafana/dashboards}}
