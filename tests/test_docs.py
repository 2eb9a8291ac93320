import re
from pathlib import Path

from kvrelay.cli import COMMANDS
from kvrelay.shared.rpc.settings import DEFAULT_PORTS
from kvrelay.shared.settings import options
from tools.settings_tables import PAGE, render

ROOT = Path(__file__).parents[1]


def test_the_configuration_page_is_current_and_whole():
    page = PAGE.read_text()
    assert page == render(), "run `make docs`"
    flags = {option.flag for command in COMMANDS.values() for option in options(command.settings)}
    assert flags == set(re.findall(r"^\| `(--[\w-]+|[A-Z_]+)", page, re.MULTILINE))
    for service, (port, http_port) in DEFAULT_PORTS.items():
        assert re.search(rf"`{service}`.* \| {port} \| {http_port} \|", page)


def test_a_second_stack_keeps_clear_of_the_ports_of_the_first():
    commands = [line for page in ROOT.glob("docs/*.md") for line in re.findall(r"kvrelay up .*", page.read_text())]
    moved = {int(port) for line in commands for port in re.findall(r"--(?:http-)?port (\d+)", line)}
    assert moved and moved.isdisjoint(port for ports in DEFAULT_PORTS.values() for port in ports)


def test_links_lead_to_files():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
