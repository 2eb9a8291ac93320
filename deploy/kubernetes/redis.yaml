# One Redis, in memory only. For more room, point the stores' KVRELAY_BACKEND at a Redis Cluster instead.
apiVersion: apps/v1
kind: Deployment
metadata: { name: redis }
spec:
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: redis }
  template:
    metadata:
      labels: { app: redis }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: redis:7.4-alpine
          args: [--requirepass, $(REDISCLI_AUTH), --maxmemory, 12gb, --maxmemory-policy, allkeys-lru, --save, ""]
          env:
            - name: REDISCLI_AUTH
              valueFrom: { secretKeyRef: { name: kvrelay, key: redis-password } }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            exec: { command: [sh, -c, redis-cli ping | grep -q PONG] }
          resources:
            requests: { cpu: "1", memory: 16Gi }
            limits: { memory: 16Gi } # above maxmemory, which does not bound reply buffers
---
apiVersion: v1
kind: Service
metadata: { name: redis }
spec:
  selector: { app: redis }
  ports:
    - { name: redis, port: 6379 }
