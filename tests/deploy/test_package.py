"""The wheel, and the versions that are installed with it."""

import importlib.metadata
import re
import subprocess
import sys
import zipfile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.checkout import PACKAGE_FILES, REPOSITORY, copy_checkout


def dependencies(name, extras):
    """The names of all that installing `name[extras]` brings."""
    found, pending = set(), [(name, extra) for extra in ("", *extras)]
    for package, extra in pending:
        for requirement in map(Requirement, importlib.metadata.requires(package) or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                needed = canonicalize_name(requirement.name)
                found.add(needed)
                pending += {(needed, each) for each in ("", *requirement.extras)} - set(pending)
    return found - {name}


def test_the_constraints_pin_every_dependency_but_those_that_torch_chooses():
    pinned = re.findall(r"^([\w.-]+)==[\w.]+$", (REPOSITORY / "constraints.txt").read_text(), re.MULTILINE)
    unpinned = dependencies("kvrelay", ["tracing"]) - set(map(canonicalize_name, pinned))
    assert {name for name in unpinned if not re.match("nvidia|cuda|setuptools", name)} == set()


def test_a_wheel_holds_every_file_of_the_source(tmp_path):
    """It is built by way of the sdist, and through the two links in kvrelay/."""
    copy_checkout(tmp_path, PACKAGE_FILES)
    source = {
        "kvrelay/" + str(path.relative_to(tmp_path)).removeprefix("kvrelay/")
        for folder in ("kvrelay", "services", "shared")
        for path in (tmp_path / folder).rglob("*")
        if path.is_file() and not path.name.startswith(".")
    }
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        built = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert built == source
    assert built >= {"kvrelay/py.typed", "kvrelay/v1/inference_pb2.pyi", "kvrelay/shared/errors.py"}
