PYTHON ?= python3
BIN := .venv/bin
PROTOC := .tools/protoc/bin/python

.PHONY: protos

# Generated stubs refuse a runtime older than their generator, so the generator is pinned at our lower bound.
$(PROTOC):
	$(PYTHON) -m venv .tools/protoc
	$@ -m pip install -q grpcio-tools==1.71.0

protos: $(PROTOC)
	$(PROTOC) -m grpc_tools.protoc -I protos --python_out=. --pyi_out=. --grpc_python_out=. protos/kvrelay/v1/*.proto
