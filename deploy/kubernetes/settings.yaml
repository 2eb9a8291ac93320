# Variables for all four services; see docs/configuration.md.
apiVersion: v1
kind: ConfigMap
metadata: { name: kvrelay }
data:
  KVRELAY_MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
  KVRELAY_PORT: "50051"
  KVRELAY_HTTP_PORT: "8000"
  KVRELAY_LOG_FORMAT: json
