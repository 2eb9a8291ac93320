"""The manifests against the real settings, and against each other. No cluster runs them here."""

import argparse
import re

import pytest
import yaml

from kvrelay.cli import COMMANDS
from kvrelay.services.tokenizer.fleet.roster import RESOLVE_SECONDS
from kvrelay.shared.settings import add_flags, options, read_settings
from tests.support.checkout import REPOSITORY

FOLDER = REPOSITORY / "deploy" / "kubernetes"
FILES = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
OBJECTS = {
    (each["kind"], each["metadata"]["name"]): each
    for name in FILES
    for each in yaml.safe_load_all((FOLDER / name).read_text())
}


def pod(name):
    return OBJECTS["DaemonSet" if name == "cache-store" else "Deployment", name]["spec"]["template"]


def settings_of(name):
    (container,) = pod(name)["spec"]["containers"]
    command, *arguments = container["args"]
    cls, parser = COMMANDS[command].settings, argparse.ArgumentParser()
    add_flags(parser, cls)
    own = {each["name"]: each.get("value", each["name"]) for each in container["env"]}
    environ = OBJECTS["ConfigMap", "kvrelay"]["data"] | own
    known = {option.variable for option in options(COMMANDS["up"].settings)}
    assert {variable for variable in environ if variable.startswith("KVRELAY_")} <= known
    return read_settings(cls, parser.parse_args(arguments), environ)


def behind(address):
    """The app that a Service's address leads to, and the Service."""
    name, _, port = address.partition(":")
    service = OBJECTS["Service", name]["spec"]
    app = service["selector"]["app"]
    assert pod(app)["metadata"]["labels"] == service["selector"]
    assert int(port) == service["ports"][0]["port"] == settings_of(app).port
    return app, service


def test_every_file_is_applied():
    assert {path.name for path in FOLDER.iterdir()} == {*FILES, "kustomization.yaml"}


@pytest.mark.parametrize("name", ["tokenizer", "prefill", "decode", "cache-store"])
def test_a_pod_starts_with_valid_settings_and_is_probed_where_it_listens(name):
    settings, spec = settings_of(name), pod(name)["spec"]
    (container,) = spec["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    data_port = {"data": settings.data_port} if name == "cache-store" else {}
    assert ports == {"grpc": settings.port, "http": settings.http_port} | data_port
    assert container["readinessProbe"]["httpGet"] == {"path": "/health", "port": "http"}
    if name in ("prefill", "decode"):
        assert container["livenessProbe"]["httpGet"] == {"path": "/live", "port": "http"}
        assert OBJECTS["Deployment", name]["spec"]["minReadySeconds"] > 2 * RESOLVE_SECONDS  # for a door to find it
    assert settings.service_secret
    assert spec["terminationGracePeriodSeconds"] > settings.drain_seconds + 5
    assert spec["enableServiceLinks"] is False  # or a Service named kvrelay would set KVRELAY_PORT


def callers(app, port):
    """The apps that the network policies let call a port by its name, or None if anybody may."""

    def selects(selector, name):
        expressions = selector.get("matchExpressions", ())
        return selector.get("matchLabels") == {"app": name} or any(name in each["values"] for each in expressions)

    assert port in {each["name"] for each in pod(app)["spec"]["containers"][0]["ports"]}
    policies = [each["spec"] for (kind, _), each in OBJECTS.items() if kind == "NetworkPolicy"]
    if not (ours := [policy for policy in policies if selects(policy["podSelector"], app)]):
        return None
    (rule,) = [rule for policy in ours for rule in policy["ingress"] if {"port": port} in rule["ports"]]
    return {each["podSelector"]["matchLabels"]["app"] for each in rule["from"]} if "from" in rule else None


def test_stores_reach_each_other_by_their_pods_addresses_and_nothing_else_reaches_a_data_port():
    store = settings_of("cache-store")
    # It finds the address itself. An IPv6 `status.podIP` has no brackets, so the store would refuse to start with it.
    assert store.peer_transfer and store.advertise_address is None
    assert callers("cache-store", "data") == {"cache-store"}


def test_the_network_policies_let_every_service_make_its_calls():
    assert callers("cache-store", "grpc") == {"tokenizer", "prefill", "decode"}
    assert callers("prefill", "grpc") == callers("decode", "grpc") == {"tokenizer"}
    assert callers("redis", "redis") == {"cache-store"}
    assert callers("tokenizer", "grpc") is None
    assert all(callers(app, "http") is None for app in ("tokenizer", "prefill", "decode", "cache-store"))


def test_the_front_door_sees_every_replica():
    door = settings_of("tokenizer")
    for address, name in ((*door.prefill, "prefill"), (*door.decode, "decode"), (*door.store, "cache-store")):
        app, service = behind(address)
        assert (app, service["clusterIP"]) == (name, "None")


@pytest.mark.parametrize("name", ["prefill", "decode"])
def test_a_worker_shares_the_arena_of_its_own_node(name):
    def arena(app):
        spec = pod(app)["spec"]
        return spec["volumes"][0]["hostPath"], spec["containers"][0]["volumeMounts"][0], spec["securityContext"]

    app, service = behind(settings_of(name).store)
    assert (app, service["internalTrafficPolicy"]) == ("cache-store", "Local")
    assert arena(name) == arena(app)
    assert arena(name)[1]["mountPath"] == settings_of(app).socket_dir


@pytest.mark.parametrize("name", ["prefill", "decode"])
def test_a_worker_has_shared_memory_for_nccl(name):
    spec = pod(name)["spec"]
    mounts = {mount["mountPath"]: mount["name"] for mount in spec["containers"][0]["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    assert volumes[mounts["/dev/shm"]]["emptyDir"] == {"medium": "Memory", "sizeLimit": "1Gi"}


@pytest.mark.parametrize("name", ["prefill", "decode"])
def test_a_worker_scales_on_a_queue_that_it_exports(name):
    (rule,) = OBJECTS["HorizontalPodAutoscaler", name]["spec"]["metrics"]
    metric = rule["pods"]["metric"]
    ((label, value),) = metric["selector"]["matchLabels"].items()
    exported = (REPOSITORY / "docs" / "metrics.md").read_text().partition("## Workers")[2].partition("\n## ")[0]
    assert re.search(rf"^\| `{metric['name']}{{{label}}}` .*`{value}`", exported, re.MULTILINE)
