# Names the images, for `kubectl apply -k`. See docs/deployment.md for them and for the Secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvrelay
images:
  - { name: kvrelay, newName: registry.example.com/kvrelay, newTag: 0.2.0 }
  - { name: kvrelay-gpu, newName: registry.example.com/kvrelay, newTag: 0.2.0-gpu }
resources: [settings.yaml, redis.yaml, cache-store.yaml, prefill.yaml, decode.yaml, tokenizer.yaml, network-policy.yaml]
