import subprocess
import sys


def loaded_by(code):
    return set(subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]).split())


def test_the_package_loads_its_client_only_on_use():
    assert b"grpc" not in loaded_by("import kvrelay")
    modules = loaded_by("from kvrelay import *")
    assert b"grpc" in modules and not modules & {b"torch", b"transformers", b"numpy", b"aiohttp"}
