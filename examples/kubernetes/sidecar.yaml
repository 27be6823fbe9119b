# The proxy beside vLLM in one pod. The engine listens on loopback, so clients reach only the proxy.
#   kubectl create secret generic proxy-keys --from-literal=keys=choose-one
apiVersion: v1
kind: ConfigMap
metadata: {name: proxy-sidecar}
data:
  proxy.toml: |
    [server]
    host = "0.0.0.0"
    api_key_files = ["/etc/proxy-keys/keys"]
    shutdown_delay = 5

    [routes]
    "/metrics/engine" = true

    [[models]]
    name = "qwen3"
    workers = ["http://127.0.0.1:8000"]
    tokenizer = "Qwen/Qwen3-8B"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: qwen3}
spec:
  selector: {matchLabels: {app: qwen3}}
  template:
    metadata:
      labels: {app: qwen3}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      terminationGracePeriodSeconds: 45
      initContainers:
        # With this policy the engine keeps running, and is stopped only after the proxy has drained.
        - name: vllm
          restartPolicy: Always
          image: vllm/vllm-openai:v0.32.0
          args:
            - Qwen/Qwen3-8B
            - --host=127.0.0.1
            - --enable-prompt-tokens-details
            - '--structured-outputs-config={"backend":"xgrammar"}'
          resources: {limits: {nvidia.com/gpu: 1}}
      containers:
        - name: proxy
          image: registry.example.com/proxy:0.1.0  # Built from examples/docker/Dockerfile.
          ports: [{name: http, containerPort: 8080}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /health, port: http}}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2}
          resources: {requests: {cpu: 500m, memory: 384Mi}, limits: {memory: 1Gi}}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/proxy}
            - {name: keys, mountPath: /etc/proxy-keys}
            - {name: scratch, mountPath: /home/proxyd, subPath: home}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - {name: config, configMap: {name: proxy-sidecar}}
        - {name: keys, secret: {secretName: proxy-keys}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: qwen3
  # The pod's annotations lead Prometheus to the proxy's metrics, and these to the engine's.
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8080"
    prometheus.io/path: /metrics/engine
spec:
  selector: {app: qwen3}
  ports: [{port: 80, targetPort: http}]
