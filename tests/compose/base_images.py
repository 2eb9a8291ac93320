"""The images that the compose file starts from: the official ones, or stand-ins where those cannot be pulled.

The stand-ins share one root file system of Debian's packages, made by mmdebstrap from this machine's apt settings.
They trust the certificate authorities that this machine does, so that pip gets through the same proxies.
"""

import hashlib
import ssl
import subprocess
import tempfile
from pathlib import Path

from tests.compose.project import has_image
from tests.support.programs import require_program

STAND_IN = "kvrelay-stand-in"
_SUITE = "bookworm"
_PACKAGES = "python3-venv,python-is-python3,ca-certificates,passwd,redis-server,prometheus"
_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# What each official image does beyond holding its program, by the variable that names the image.
_RECIPES = {
    "PYTHON_IMAGE": f"ENV LANG=C.UTF-8 PIP_CERT={_BUNDLE} SSL_CERT_FILE={_BUNDLE} PIP_DEFAULT_TIMEOUT=180",
    "REDIS_IMAGE": "RUN install -d -o redis /data\nWORKDIR /data\nUSER redis",
    "PROMETHEUS_IMAGE": 'RUN install -d -o nobody /prometheus\nUSER nobody\nENTRYPOINT ["prometheus"]',
}


def base_images(wanted):
    """The image for each variable of .env.example: the one in `wanted` if it can be had, and otherwise a stand-in."""
    return {
        name: wanted[name] if has_image(wanted[name]) or _pull(wanted[name]) else _stand_in(name) for name in _RECIPES
    }


def _pull(image):
    try:
        return subprocess.run(["docker", "pull", "--quiet", image], timeout=300).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def _stand_in(variable):
    image = f"{STAND_IN}:{variable.removesuffix('_IMAGE').lower()}"
    recipe = f"FROM {_root_image()}\n{_RECIPES[variable]}\n"
    subprocess.run(["docker", "build", "--quiet", "--tag", image, "-"], input=recipe, text=True, check=True)
    return image


def _root_image():
    """Its tag names what it was made from, so it is made again only when the packages or the certificates change."""
    certificates = Path(ssl.get_default_verify_paths().cafile or _BUNDLE)
    digest = hashlib.sha256(f"{_SUITE} {_PACKAGES}".encode() + certificates.read_bytes()).hexdigest()
    image = f"{STAND_IN}:root-{digest[:12]}"
    if has_image(image):
        return image
    with tempfile.TemporaryDirectory() as folder:
        apt_settings, archive = Path(folder, "apt.conf"), Path(folder, "root.tar")
        apt_settings.write_bytes(subprocess.check_output(["apt-config", "dump", "--no-empty", "Acquire"]))
        command = [
            require_program("mmdebstrap"),
            "--variant=apt",
            f"--include={_PACKAGES}",
            f"--aptopt={apt_settings}",
            '--aptopt=Acquire::Retries "5"',
            f"--customize-hook=upload {certificates} {_BUNDLE}",
        ]
        subprocess.run([*command, _SUITE, archive], check=True)
        subprocess.run(["docker", "import", archive, image], check=True)
    return image
