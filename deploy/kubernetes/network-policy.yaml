# Who may call what, where the cluster's network enforces policies. The front door and the metrics ports stay open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: cache-store }
spec:
  podSelector:
    matchLabels: { app: cache-store }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: data }] # pages between stores
      from:
        - podSelector: { matchLabels: { app: cache-store } }
    - ports: [{ port: grpc }]
      from:
        - podSelector: { matchLabels: { app: tokenizer } }
        - podSelector: { matchLabels: { app: prefill } }
        - podSelector: { matchLabels: { app: decode } }
    - ports: [{ port: http }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: workers }
spec:
  podSelector:
    matchExpressions:
      - { key: app, operator: In, values: [prefill, decode] }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: grpc }]
      from:
        - podSelector: { matchLabels: { app: tokenizer } }
    - ports: [{ port: http }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: redis }
spec:
  podSelector:
    matchLabels: { app: redis }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: redis }]
      from:
        - podSelector: { matchLabels: { app: cache-store } }
