apiVersion: apps/v1
kind: Deployment
metadata: { name: tokenizer }
spec:
  replicas: 2
  selector:
    matchLabels: { app: tokenizer }
  template:
    metadata:
      labels: { app: tokenizer }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: { runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001 }
      containers:
        - name: tokenizer
          image: kvrelay
          args: [tokenizer, --prefill, "prefill:50051", --decode, "decode:50051", --store, "cache-store:50051"]
          envFrom:
            - configMapRef: { name: kvrelay }
          env:
            - name: KVRELAY_SERVICE_SECRET
              valueFrom: { secretKeyRef: { name: kvrelay, key: service-secret } }
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: kvrelay, key: hf-token, optional: true } }
            - name: KVRELAY_API_KEY
              valueFrom: { secretKeyRef: { name: kvrelay, key: api-key } }
            - name: KVRELAY_ADMIN_KEY
              valueFrom: { secretKeyRef: { name: kvrelay, key: admin-key } }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
          livenessProbe: # not /health, which also fails while no decode worker is ready
            httpGet: { path: /metrics, port: http }
            initialDelaySeconds: 120
            timeoutSeconds: 5
          lifecycle:
            preStop: # it refuses new requests from SIGTERM on, so let the Service drop it first
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "2", memory: 1Gi }
---
apiVersion: v1
kind: Service
metadata: { name: tokenizer }
spec:
  selector: { app: tokenizer }
  ports:
    - { name: grpc, port: 50051, appProtocol: kubernetes.io/h2c }
    - { name: http, port: 8000 }
