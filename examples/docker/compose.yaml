# API_KEY=choose-one docker compose -f examples/docker/compose.yaml up
# The proxy is at 127.0.0.1:8080, traces at :16686 and the dashboard at :3000. vLLM needs a GPU.
services:
  proxy:
    build: {context: ../.., dockerfile: examples/docker/Dockerfile}
    environment:
      API_KEY: ${API_KEY:?set API_KEY}
    ports: ["127.0.0.1:8080:8080"]
    volumes:
      - ./proxy.toml:/etc/proxy/proxy.toml:ro
      - proxy-home:/home/proxyd
    init: true
    stop_grace_period: 35s

  vllm:
    image: vllm/vllm-openai:v0.32.0
    command:
      - Qwen/Qwen3-8B
      - --enable-prompt-tokens-details
      - '--structured-outputs-config={"backend":"xgrammar"}'
    ipc: host
    environment: {HF_HOME: /models}
    volumes: ["models:/models"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  jaeger:
    image: jaegertracing/all-in-one:1.76.0
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../grafana/alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/datasources.yml:/etc/grafana/provisioning/datasources/proxy.yml:ro
      - ../grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/proxy.yml:ro
      - ../grafana/dashboard.json:/var/lib/grafana/dashboards/proxy.json:ro

volumes:
  models:
  proxy-home:
