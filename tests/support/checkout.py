"""This checkout's files, for the tests that build or deploy a copy of them."""

import re
import shutil
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PACKAGE_FILES = ("kvrelay", "services", "shared", "pyproject.toml", "README.md", "LICENSE")
COMPOSE_FILES = ("docker-compose.yml", "docker-compose.gpu.yml", "docker-compose.hosts.yml", "deploy")
IMAGE_FILES = ("Dockerfile", ".dockerignore", "constraints.txt", *PACKAGE_FILES)
# Compose's variables, with the defaults that .env.example gives.
ENV_EXAMPLE = dict(re.findall(r"^#([A-Z_]+)=(.*)", (REPOSITORY / ".env.example").read_text(), re.MULTILINE))


def copy_checkout(folder, names):
    for name in names:
        if (REPOSITORY / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(REPOSITORY / name, folder / name, symlinks=True, ignore=ignore, dirs_exist_ok=True)
        else:
            shutil.copy(REPOSITORY / name, folder)


def write_dotenv(folder, variables):
    (folder / ".env").write_text("".join(f"{name}='{value}'\n" for name, value in variables.items()))
