# A store on each node. The node's workers map its arena through a socket in /run/kvrelay. The stores pull pages
# from each other's data ports, and Redis keeps what no arena has room for.
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: cache-store }
spec:
  selector:
    matchLabels: { app: cache-store }
  template:
    metadata:
      labels: { app: cache-store }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext: { runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001 }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      initContainers:
        - name: own-socket-folder # the kubelet makes it for root
          image: kvrelay
          command: [chown, "10001:10001", /var/lib/kvrelay/arena]
          securityContext: { runAsUser: 0 }
          volumeMounts:
            - { name: arena, mountPath: /var/lib/kvrelay/arena }
      containers:
        - name: cache-store
          image: kvrelay
          args: [cache-store, --socket-dir, /var/lib/kvrelay/arena, --memory-bytes, 8GiB, --data-port, "50055"]
          envFrom:
            - configMapRef: { name: kvrelay }
          env:
            - name: KVRELAY_SERVICE_SECRET
              valueFrom: { secretKeyRef: { name: kvrelay, key: service-secret } }
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: kvrelay, key: redis-password } }
            - name: KVRELAY_BACKEND
              value: redis://:$(REDIS_PASSWORD)@redis:6379
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8000 }
            - { name: data, containerPort: 50055 }
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: http }
            initialDelaySeconds: 120
            timeoutSeconds: 5
          resources:
            # It must fit on every node. Spare cores are used too, and each moves about 2 GB/s between stores.
            requests: { cpu: "1", memory: 10Gi }
            limits: { memory: 10Gi } # above --memory-bytes: the arena is charged to this container
          volumeMounts:
            - { name: arena, mountPath: /var/lib/kvrelay/arena }
      volumes:
        - name: arena
          hostPath: { path: /run/kvrelay, type: DirectoryOrCreate }
---
# For workers: the store of their own node.
apiVersion: v1
kind: Service
metadata: { name: local-store }
spec:
  internalTrafficPolicy: Local
  selector: { app: cache-store }
  ports:
    - { name: grpc, port: 50051 }
---
# For front doors, whose admin calls go to every store.
apiVersion: v1
kind: Service
metadata: { name: cache-store }
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: cache-store }
  ports:
    - { name: grpc, port: 50051 }
