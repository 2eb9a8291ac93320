"""The compose files and the image, as nearly as a machine without a Docker engine can run them."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
import zipfile

import pytest

from kvrelay.launcher.group import doomed_group
from tests.support.containers import Network, can_make_namespaces, compose_up
from tests.support.image import REPOSITORY, Image, dependencies
from tests.support.models import reference_greedy, tiny_model
from tests.support.programs import free_port, require_program, wait_until
from tests.support.prompts import random_prompt
from tests.support.stack import http_get, is_healthy

GPU = ("-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml")
EXAMPLE = dict(re.findall(r"^#([A-Z_]+)=(.*)", (REPOSITORY / ".env.example").read_text(), re.MULTILINE))


def compose_config(folder, *flags, **dotenv):
    """The services, from a copy of the files that has `dotenv` as its .env."""
    for name in GPU[1::2]:
        shutil.copy(REPOSITORY / name, folder)
    shutil.copytree(REPOSITORY / "deploy", folder / "deploy", dirs_exist_ok=True)
    if dotenv:
        (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in dotenv.items()))
    command = [require_program("docker-compose"), *flags, "config", "--format", "json"]
    done = subprocess.run(command, cwd=folder, env={"HOME": str(folder)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_only_the_front_door_and_dashboards_are_published_and_on_loopback(tmp_path):
    services = compose_config(tmp_path, "--profile", "grafana")
    published = {(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", ())}
    assert published == {(name, "127.0.0.1") for name in ("tokenizer", "prometheus", "grafana")}
    assert [name for name, each in services.items() if not (each.get("restart") and each.get("healthcheck"))] == [
        "keys"
    ]
    binds = [volume["source"] for each in services.values() for volume in each["volumes"] if volume["type"] == "bind"]
    assert binds and all(map(os.listdir, binds))
    assert "grafana" not in compose_config(tmp_path)


def test_the_override_gives_each_worker_a_gpu_and_all_its_memory(tmp_path):
    services = compose_config(tmp_path, *GPU)
    for name, gpu in (("prefill", "0"), ("decode", "1")):
        assert services[name]["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == [gpu]
        assert services[name]["build"]["args"]["DEVICE"] == "gpu"
        assert services[name]["environment"]["KVRELAY_KV_CACHE_TOKENS"] == ""


def test_the_example_lists_every_setting_with_its_default():
    files = "".join((REPOSITORY / name).read_text() for name in reversed(GPU[1::2]))
    defaults = dict(re.findall(r"\$\{(\w+):-([^}]*)\}", files))
    assert defaults | {"KVRELAY_MODEL": "HuggingFaceTB/SmolLM2-135M-Instruct", "MODELS_DIR": ""} == EXAMPLE


def test_the_constraints_pin_every_dependency_but_those_that_torch_chooses():
    pinned = re.findall(r"^([\w.-]+)==[\w.]+$", (REPOSITORY / "constraints.txt").read_text(), re.MULTILINE)
    unpinned = dependencies("kvrelay", ["tracing"]) - {re.sub(r"[_.]", "-", name.lower()) for name in pinned}
    assert {name for name in unpinned if not re.match("nvidia|cuda|setuptools", name)} == set()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"))


def test_a_wheel_from_the_checkout_holds_what_the_image_does(image, tmp_path):
    """By way of the sdist, and through the two links, which the Dockerfile goes round."""
    for name in ("kvrelay", "services", "shared"):
        shutil.copytree(REPOSITORY / name, tmp_path / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        built = {name for name in wheel.namelist() if ".dist-info/" not in name}
    (site,) = image.root.glob("opt/kvrelay/lib/*/site-packages")
    installed = {path for path in site.glob("kvrelay/**/*") if path.is_file() and path.suffix != ".pyc"}
    assert built == {str(path.relative_to(site)) for path in installed}
    assert built >= {"kvrelay/py.typed", "kvrelay/v1/inference_pb2.pyi", "kvrelay/shared/kernels/triton/decoder.py"}


def test_the_installed_wheel_serves_outside_the_checkout(image, tmp_path):
    assert image.user.partition(":")[0] not in ("0", "root")
    env = {name: image.env[name] for name in ("PATH", "PYTHONPATH", "OMP_NUM_THREADS")} | {"HOME": str(tmp_path)}
    port, http_port = free_port(), free_port()
    flags = f"--port {port} --http-port {http_port} --prefill-workers 0 --kv-cache-tokens 4096 --memory-bytes 16MiB"
    with subprocess.Popen(["kvrelay", "up", "--model", tiny_model(), *flags.split()], env=env, cwd=tmp_path) as up:
        try:
            wait_until(lambda: up.poll() is not None or is_healthy(f"http://127.0.0.1:{http_port}"), "up", seconds=240)
            program = (
                "import kvrelay; print(kvrelay.__file__); "
                f"print(kvrelay.Client('127.0.0.1:{port}').generate([5, 6, 7], max_tokens=4, temperature=0).token_ids)"
            )
            path, tokens = subprocess.check_output(["python", "-c", program], env=env, cwd=tmp_path).splitlines()
            assert path.decode().startswith(str(image.root))
            assert json.loads(tokens) == reference_greedy(tiny_model(), [5, 6, 7], 4)
            up.send_signal(signal.SIGINT)
            assert up.wait(timeout=90) == 0
        finally:
            up.kill()


@pytest.fixture(scope="module")
def deployment(image, tmp_path_factory):
    """`docker compose up --scale decode=3`, with a .env that names a model in a local folder."""
    for program in ("ip", "nsenter", "setpriv", "redis-server", "prometheus"):
        require_program(program)
    if not can_make_namespaces():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("network namespaces need root")
    folder, model = tmp_path_factory.mktemp("compose"), tiny_model()
    services = compose_config(folder, MODELS_DIR=model.parent, KVRELAY_MODEL=f"/var/lib/kvrelay/models/{model.name}")
    with (
        doomed_group() as group,
        contextlib.closing(Network(group)) as network,
        compose_up(services, image, network, folder, scale={"decode": 3}) as running,
    ):
        wait_until(lambda: ready_workers(running) == 4, "all workers to join")
        yield network, running


def ready_workers(running):
    done = running["tokenizer"][0].exec("kvrelay", "status", "--json")
    return sum(worker["state"] == "ready" for worker in json.loads(done.stdout)["workers"])


def post(deployment, path, body, key="none"):
    network, running = deployment
    url, headers = f"http://{running['tokenizer'][0].address}:8000{path}", {"Authorization": f"Bearer {key}"}
    with network.entered():
        return json.loads(http_get(urllib.request.Request(url, json.dumps(body).encode(), headers)))


def complete(deployment, prompt):
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    reply = post(deployment, "/v1/completions", body)
    assert reply["choices"][0]["token_ids"] == reference_greedy(tiny_model(), prompt, 8)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def query(deployment, expression):
    network, running = deployment
    url = f"http://{running['prometheus'][0].address}:9090/api/v1/query?query={urllib.request.quote(expression)}"
    with network.entered():
        return sum(float(series["value"][1]) for series in json.loads(http_get(url))["data"]["result"])


def test_a_prompt_goes_through_prefill_and_the_shared_arena(deployment):
    _, running = deployment
    assert complete(deployment, random_prompt(1, 700)) == 0
    assert "handoff=640 computed=60" in running["tokenizer"][0].log_text()
    for worker in (*running["prefill"], *running["decode"]):
        assert "pages travel through the shared arena" in worker.log_text()


def test_the_admin_key_is_random_and_pages_outlast_a_restart_of_redis(deployment):
    _, running = deployment
    key = running["tokenizer"][0].exec("cat", "keys/admin").stdout.strip()
    assert len(key) >= 32
    with pytest.raises(urllib.error.HTTPError, match="401"):
        post(deployment, "/admin/flush", {"tier": "all"})
    post(deployment, "/admin/flush", {"tier": "all"}, key)
    prompt, (redis,) = random_prompt(2, 700), running["redis"]
    assert complete(deployment, prompt) == 0
    wait_until(lambda: len(redis.exec("redis-cli", "keys", "kvrelay:page:*").stdout.split()) == 11, "the back-up")
    assert redis.stop() == 0
    redis.start().wait_healthy()

    def hits_after_flush():
        for tier in ("device", "memory"):
            post(deployment, "/admin/flush", {"tier": tier}, key)
        return complete(deployment, prompt) == 640

    assert len(redis.exec("redis-cli", "keys", "kvrelay:page:*").stdout.split()) == 11
    wait_until(hits_after_flush, "the store to use Redis again")


def test_prometheus_finds_every_replica(deployment):
    wait_until(lambda: query(deployment, "sum(up)") == 6, "six targets to be up")
    assert query(deployment, 'sum(up{job="decode"})') == 3


def test_the_front_door_follows_replicas_that_leave_and_join_the_name(deployment):
    network, running = deployment
    address = network.addresses["decode"].pop()
    wait_until(lambda: f"worker removed role=decode address={address}:" in running["tokenizer"][0].log_text(), "DNS")
    assert ready_workers(running) == 3
    network.addresses["decode"].append(address)
    wait_until(lambda: ready_workers(running) == 4, "the replica to join")


def test_every_service_stops_cleanly_and_its_health_check_notices(deployment):
    """Last, as it stops them."""
    _, running = deployment
    assert [decode.stop() for decode in running["decode"]] == [0, 0, 0]
    wait_until(lambda: not running["tokenizer"][0].is_healthy(), "the front door to be unhealthy")
    assert [running[name][0].stop() for name in ("tokenizer", "prefill", "cache-store")] == [0, 0, 0]
