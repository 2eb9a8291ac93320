"""What the compose files and the Dockerfile say, which needs no Docker engine. tests/compose runs them."""

import json
import os
import re
import subprocess

import pytest

from tests.support.checkout import COMPOSE_FILES, ENV_EXAMPLE, REPOSITORY, copy_checkout, write_dotenv
from tests.support.programs import find_compose, skip_without

GPU = ("-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml")
HOSTS = ("-f", "docker-compose.yml", "-f", "docker-compose.hosts.yml")
OUR_SERVICES = ("keys", "tokenizer", "prefill", "decode", "cache-store")


def compose_config(folder, *flags, shell=(), **dotenv):
    """The services, from a copy of the files that has `dotenv` as its .env."""
    copy_checkout(folder, COMPOSE_FILES)
    if dotenv:
        write_dotenv(folder, dotenv)
    command = [*(find_compose() or skip_without("Docker Compose 2")), *flags, "config", "--format", "json"]
    env = dict(shell, HOME=os.environ["HOME"])  # Docker may keep its Compose plugin there.
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_only_the_front_door_and_dashboards_are_published_and_on_loopback(tmp_path):
    services = compose_config(tmp_path, "--profile", "grafana")
    published = {(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", ())}
    assert published == {(name, "127.0.0.1") for name in ("tokenizer", "prometheus", "grafana")}
    unwatched = [name for name, each in services.items() if not (each.get("restart") and each.get("healthcheck"))]
    assert unwatched == ["keys"]
    binds = [volume["source"] for each in services.values() for volume in each["volumes"] if volume["type"] == "bind"]
    assert binds and all(map(os.listdir, binds))
    assert "grafana" not in compose_config(tmp_path)


def test_one_variable_moves_the_grpc_port(tmp_path):
    for dotenv, published in (({}, "50051"), ({"GRPC_PORT": 15051}, "15051")):
        ports = compose_config(tmp_path, **dotenv)["tokenizer"]["ports"]
        assert {port["target"]: port["published"] for port in ports} == {50051: published, 8000: "8000"}


@pytest.mark.parametrize(("flags", "device"), [((), "cpu"), (GPU, "gpu")])
def test_one_image_is_built_once_and_never_pulled(tmp_path, flags, device):
    services = compose_config(tmp_path, *flags)
    assert [name for name, each in services.items() if "build" in each] == ["keys"]
    assert services["keys"]["build"]["args"].get("DEVICE", "cpu") == device
    for name in OUR_SERVICES:
        assert (services[name]["image"], services[name]["pull_policy"]) == (f"kvrelay:{device}", "never")


def test_every_stage_of_the_image_is_needed():
    """Without BuildKit, Docker builds even a stage that nothing uses, such as one for another device."""
    dockerfile = (REPOSITORY / "Dockerfile").read_text()
    stages = re.findall(r"^FROM (\S+)(?: AS (\S+))?$", dockerfile, re.MULTILINE)
    assert {parent for parent, _ in stages} == {"${PYTHON_IMAGE}"}
    assert {name for _, name in stages[:-1]} == set(re.findall(r"--from=(\S+)", dockerfile))
    assert f"ARG PYTHON_IMAGE={ENV_EXAMPLE['PYTHON_IMAGE']}\n" in dockerfile


@pytest.mark.parametrize("flags", [(), GPU])
def test_every_image_and_index_can_come_from_a_mirror(tmp_path, flags):
    mirrored = {name: f"mirror.example/{name.lower()}" for name in ENV_EXAMPLE if name.endswith(("_IMAGE", "_INDEX"))}
    services = compose_config(tmp_path, *flags, "--profile", "grafana", **mirrored)
    pulled = {each["image"] for name, each in services.items() if name not in OUR_SERVICES}
    arguments = services["keys"]["build"]["args"]
    assert pulled | (set(arguments.values()) - {"gpu"}) == set(mirrored.values())
    assert set(arguments) <= set(re.findall(r"^ARG (\w+)", (REPOSITORY / "Dockerfile").read_text(), re.MULTILINE))


def test_the_override_gives_each_worker_a_gpu_all_its_memory_and_room_for_nccl(tmp_path):
    services = compose_config(tmp_path, *GPU)
    for name, gpu in (("prefill", "0"), ("decode", "1")):
        assert services[name]["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == [gpu]
        assert services[name]["environment"]["KVRELAY_KV_CACHE_TOKENS"] == ""
        assert int(services[name]["shm_size"]) == 2**30


def test_a_host_of_a_fleet_publishes_its_workers_and_data_port_on_its_own_address_only(tmp_path):
    workers = "decode:50051,192.0.2.6:50053"
    dotenv = {"HOST_ADDRESS": "192.0.2.5", "KVRELAY_SERVICE_SECRET": "common", "DECODE_WORKERS": workers}
    services = compose_config(tmp_path, *HOSTS, **dotenv)
    store = services["cache-store"]["environment"]
    assert store["KVRELAY_ADVERTISE_ADDRESS"] == "192.0.2.5"
    for name, published, target in (
        ("prefill", "50052", 50051),
        ("decode", "50053", 50051),
        ("cache-store", store["KVRELAY_DATA_PORT"], int(store["KVRELAY_DATA_PORT"])),
    ):
        (port,) = services[name]["ports"]
        assert (port["host_ip"], port["published"], port["target"]) == ("192.0.2.5", published, target)
    assert {services[name]["environment"]["KVRELAY_SERVICE_SECRET"] for name in OUR_SERVICES[1:]} == {"common"}
    assert services["tokenizer"]["command"] == ["tokenizer", "--prefill", "prefill:50051", "--decode", workers]


def test_a_fleets_secret_reaches_all_services_from_the_shell_too(tmp_path):
    services = compose_config(tmp_path, *HOSTS, shell={"KVRELAY_SERVICE_SECRET": "common"}, HOST_ADDRESS="192.0.2.5")
    assert {services[name]["environment"].get("KVRELAY_SERVICE_SECRET") for name in OUR_SERVICES[1:]} == {"common"}


def test_the_example_lists_every_setting_with_its_default():
    files = "".join((REPOSITORY / name).read_text() for name in reversed(GPU[1::2]))
    defaults = dict(re.findall(r"\$\{(\w+):-([^}]*)\}", files))
    assert defaults | {"KVRELAY_MODEL": "HuggingFaceTB/SmolLM2-135M-Instruct", "MODELS_DIR": ""} == ENV_EXAMPLE
