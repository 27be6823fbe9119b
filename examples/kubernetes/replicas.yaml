# Stateless replicas in front of engine pods labelled app=vllm. They share one Redis, so that any of
# them can continue a conversation.
#   kubectl create secret generic proxy-keys --from-literal=keys=choose-one
#   kubectl create secret generic proxy-store --from-literal=url=redis://:password@redis:6379/0
apiVersion: v1
kind: Service
metadata: {name: vllm}
spec:
  clusterIP: None  # Headless: the proxy finds each pod, and routes by load and prefix itself.
  selector: {app: vllm}
  ports: [{port: 50051}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: proxy}
data:
  proxy.toml: |
    [server]
    host = "0.0.0.0"
    api_key_files = ["/etc/proxy-keys/keys"]
    shutdown_delay = 5

    [[models]]
    name = "qwen3"
    workers = ["grpc://vllm:50051"]

    [store]
    url = "${STORE_URL}"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: proxy}
spec:
  replicas: 3
  selector: {matchLabels: {app: proxy}}
  template:
    metadata:
      labels: {app: proxy}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      enableServiceLinks: false  # A service named proxy would set PROXY_ variables.
      terminationGracePeriodSeconds: 45
      containers:
        - name: proxy
          image: registry.example.com/proxy:0.1.0  # Built from examples/docker/Dockerfile.
          env:
            - {name: STORE_URL, valueFrom: {secretKeyRef: {name: proxy-store, key: url}}}
          ports: [{name: http, containerPort: 8080}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /health, port: http}}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2}
          resources: {requests: {cpu: "1", memory: 384Mi}, limits: {memory: 1Gi}}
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
        - {name: config, configMap: {name: proxy}}
        - {name: keys, secret: {secretName: proxy-keys}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: proxy}
spec:
  selector: {app: proxy}
  ports: [{port: 80, targetPort: http}]
