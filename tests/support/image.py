"""Follows the Dockerfile without Docker: the same steps on the same files, in a folder.

Nothing is downloaded. pip finds the declared dependencies, and only those, as links to the ones installed here.
"""

import fnmatch
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REPOSITORY = Path(__file__).parents[2]


def dependencies(name, extras=()):
    """The names of all that installing `name[extras]` brings."""
    found, pending = set(), [(name, extra) for extra in ("", *extras)]
    for package, extra in pending:
        for requirement in map(Requirement, importlib.metadata.requires(package) or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                found.add(needed := canonicalize_name(requirement.name))
                pending += {(needed, each) for each in ("", *requirement.extras)} - set(pending)
    return found - {name}


def _link_dependencies(folder):
    folder.mkdir()
    for distribution in map(importlib.metadata.distribution, dependencies("kvrelay", ["tracing"])):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution.locate_file(top))


def _is_ignored(path):
    """As in .dockerignore: the last pattern that matches the path, or a folder above it, decides."""
    relative, ignored = path.relative_to(REPOSITORY), False
    for line in (REPOSITORY / ".dockerignore").read_text().split():
        if any(fnmatch.fnmatch(str(part), line.removeprefix("!")) for part in (relative, *relative.parents[:-1])):
            ignored = not line.startswith("!")
    return ignored


def _instructions():
    """Those of the last stage, after those of the stages that it is built from."""
    stages, steps = {}, []
    text = (REPOSITORY / "Dockerfile").read_text().replace("\\\n", "")
    for name, default in re.findall(r"^ARG (\w+)=(\S*)", text, re.MULTILINE):
        text = text.replace(f"${{{name}}}", default)
    for word, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if word == "FROM":
            parent, _, name = rest.partition(" AS ")
            steps = stages[name] = list(stages.get(parent, ()))
        else:
            steps.append((word, rest))
    return steps


class Image:
    """Its programs lie under `root`. `env`, `workdir`, `user` and `entrypoint` are as a container would have them."""

    def __init__(self, root):
        self.root = root
        _link_dependencies(root / "dependencies")
        path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
        self.env = {"PATH": path, "PYTHONPATH": str(root / "dependencies"), "OMP_NUM_THREADS": "1"}
        self.workdir, self.user, self.entrypoint = "/", "0", []
        for word, rest in _instructions():
            if word == "ENV":
                self.env |= dict(pair.split("=", 1) for pair in rest.replace("$PATH", "").split())
            elif word == "WORKDIR":
                self.workdir = rest
                self._inside(".").mkdir(parents=True, exist_ok=True)
            elif word == "COPY":
                self._copy(*rest.split())
            elif word == "RUN" and "useradd" not in rest:  # which would change this machine
                self._run(rest if os.geteuid() == 0 else rest.partition("&& chown")[0], path)
            elif word == "USER":
                self.user = rest
            elif word == "ENTRYPOINT":
                self.entrypoint = json.loads(rest)
            else:
                assert word in ("RUN", "EXPOSE", "CMD"), f"{word} is not followed here"
        self.env["PATH"] = self._moved(self.env["PATH"]) + os.defpath
        shutil.rmtree(root / "src")  # so that only what was installed can be imported

    def _moved(self, text):
        return re.sub(r"(?<![\w/:])/(?=opt/|var/)", f"{self.root}/", text)

    def _inside(self, path):
        return self.root / self.workdir.lstrip("/") / path

    def _copy(self, *names):
        def ignored(folder, children):
            return [child for child in children if _is_ignored(Path(folder, child))]

        for source in (REPOSITORY / name for name in names[:-1]):
            assert not _is_ignored(source), f".dockerignore hides {source.name}"
            if source.is_dir():
                shutil.copytree(source, self._inside(names[-1]), symlinks=True, ignore=ignored)
            else:
                shutil.copy(source, self._inside(names[-1]))

    def _run(self, command, outer_path):
        # To pip, a false PIP_NO_BUILD_ISOLATION turns isolation off.
        offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_CONFIG_FILE": os.devnull}
        env = self.env | offline | {"PATH": self._moved(self.env["PATH"]) + outer_path}
        if "venv" in command:
            del env["PYTHONPATH"]
        done = subprocess.run(
            self._moved(command), shell=True, cwd=self._inside("."), env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, f"RUN {command}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"
