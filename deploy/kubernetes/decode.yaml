apiVersion: apps/v1
kind: Deployment
metadata: { name: decode }
spec:
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # there may be no spare GPU
  minReadySeconds: 15 # a worker looks ready until a front door has told it otherwise
  selector:
    matchLabels: { app: decode }
  template:
    metadata:
      labels: { app: decode }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 260
      securityContext: { runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001 }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: decode
          image: kvrelay-gpu
          # When the model changes, no other worker can take over the streams of the last old one, so it drains for long.
          args: [decode, --device, cuda, --store, "local-store:50051", --drain-seconds, "240"]
          envFrom:
            - configMapRef: { name: kvrelay }
          env:
            - name: KVRELAY_SERVICE_SECRET
              valueFrom: { secretKeyRef: { name: kvrelay, key: service-secret } }
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: kvrelay, key: hf-token, optional: true } }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
          startupProbe: # 30 minutes to download and load, both its own weights and those of an update
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe: # not /health, which also fails while it catches up with an update of the weights
            httpGet: { path: /live, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: arena, mountPath: /var/lib/kvrelay/arena }
            - { name: models, mountPath: /var/lib/kvrelay/models }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: arena
          hostPath: { path: /run/kvrelay, type: DirectoryOrCreate }
        - name: models
          emptyDir: {}
        - name: shm # With --tp-size, NCCL needs more than a container's 64 MB.
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
---
# Front doors find the replicas here, and follow their readiness themselves.
apiVersion: v1
kind: Service
metadata: { name: decode }
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: decode }
  ports:
    - { name: grpc, port: 50051 }
---
# Needs an adapter that serves Prometheus's series as custom metrics, such as prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: { name: decode }
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: decode }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: kvrelay_queue_depth
          selector:
            matchLabels: { queue: waiting_for_memory }
        target: { type: AverageValue, averageValue: "4" }
  behavior:
    scaleDown: { stabilizationWindowSeconds: 900 } # a worker takes minutes to come back
