# Makes this machine one host of a fleet, whose stores pull pages from each other. See docs/deployment.md.
#   docker compose -f docker-compose.yml -f docker-compose.hosts.yml up
# It needs these in .env:
#   HOST_ADDRESS            this machine's IPv4 address on the network between the hosts
#   KVRELAY_SERVICE_SECRET  the same on every host
# A host that runs the front door also lists the fleet's workers, as HOST:PORT with commas between:
#   PREFILL_WORKERS         by default prefill:50051, which is this host's. Another's is on port 50052
#   DECODE_WORKERS          by default decode:50051. Another host's is on port 50053
x-secret: &secret # the shell's variables reach a container only if they are named
  KVRELAY_SERVICE_SECRET: ${KVRELAY_SERVICE_SECRET:?give every host the same secret in .env}

services:
  tokenizer:
    environment: *secret
    command: [tokenizer, --prefill, "${PREFILL_WORKERS:-prefill:50051}", --decode, "${DECODE_WORKERS:-decode:50051}"]

  prefill:
    environment: *secret
    ports:
      - ${HOST_ADDRESS:?give the address of this host in .env}:50052:50051

  decode:
    environment: *secret
    ports:
      - ${HOST_ADDRESS:?give the address of this host in .env}:50053:50051

  cache-store:
    environment:
      <<: *secret
      KVRELAY_ADVERTISE_ADDRESS: ${HOST_ADDRESS:?give the address of this host in .env}
    ports:
      - ${HOST_ADDRESS:?give the address of this host in .env}:50055:50055
