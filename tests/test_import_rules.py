"""The boundaries between packages, checked on the source and so for imports inside functions too."""

import ast
import functools
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "kvrelay"


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {
    module_name(path): path
    for root in (PACKAGE, PACKAGE / "shared", PACKAGE / "services")  # rglob does not follow the two links
    for path in root.rglob("*.py")
}


def run_time_nodes(node):
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from run_time_nodes(child)


@functools.cache
def imports(module):
    names = set()
    for node in run_time_nodes(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {".".join(name.split(".")[:length]) for name in names for length in range(1, name.count(".") + 2)}


def under(package):
    modules = [module for module in MODULES if f"{module}.".startswith(f"{package}.")]
    assert modules, f"{package} does not exist"
    return modules


def chain_to(target, package):
    """A chain of imports that leads from `package` to `target`, if there is one."""
    chains = [[module] for module in under(package)]
    seen = set()
    for chain in chains:
        if target in imports(chain[-1]):
            return [*chain, target]
        for module in imports(chain[-1]) & MODULES.keys() - seen:
            seen.add(module)
            chains.append([*chain, module])
    return None


SERVICES = [f"kvrelay.services.{name}" for name in ("tokenizer", "prefill", "decode", "cache_store")]


@pytest.mark.parametrize("service", SERVICES)
def test_no_service_imports_another(service):
    assert [chain for other in SERVICES if other != service and (chain := chain_to(other, service))] == []


def test_shared_imports_no_service():
    assert chain_to("kvrelay.services", "kvrelay.shared") is None


@pytest.mark.parametrize(
    "package",
    [
        "kvrelay.client",
        "kvrelay.services.cache_store",
        "kvrelay.shared.engine.scheduler",
        "kvrelay.shared.cache.allocator",
        "kvrelay.shared.cache.radix",
    ],
)
def test_imports_no_torch(package):
    assert chain_to("torch", package) is None


def test_the_check_follows_indirect_imports():
    assert len(chain_to("torch", "kvrelay.services.decode")) > 2
