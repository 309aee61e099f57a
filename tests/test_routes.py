"""SGLang's routes are spelled in its own folder, so that a new release changes one place."""

import ast
import re
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parents[1] / "packages"
ROUTE = re.compile(
    r"(?<![\w./-])/(v1/\w+|generate|health\w*|(get_)?(server|model)_info|flush_cache|abort_request"
    r"|(pause|continue)_generation|update_weights?_\w+|weights_checker|pull_weights|workers|metrics"
    r"|(is_)?scal\w+_elastic_ep|(release|resume)_memory_occupation|readiness|liveness)(?![\w.])"
)
ALLOWED = (
    "pdserver/_engines/sglang/",
    "pdserver/_engines/sim/",  # it serves them
    "conformance/_scenarios/",  # their requests
    "conformance/_requests/",
    "conformance/_follow_ups/script.py",  # it runs without splitrig
    "oracle/_readers/",  # of requests and replies
    "flows/_training/grpo/fleet.py",  # the trainer that stands alone
    "weightsync/_sglang_plugin.py",  # it adds a route to SGLang, and installs without pdserver
)


def routes_in(source):
    """The routes in the strings of some code. Docstrings may name them."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    strings = (n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)
    return [m[0] for text in strings if isinstance(text, str) for m in ROUTE.finditer(text)]


@pytest.mark.parametrize(
    ("source", "routes"),
    [
        ("client.get('/server_info')", ["/server_info"]),
        ("wait(f'{url}/health')", ["/health"]),
        ("print('see /v1/models')", ["/v1/models"]),
        ("'Posts to /generate.'\nopen('logs/generate')", []),
    ],
)
def test_a_route_is_found(source, routes):
    assert routes_in(source) == routes


def test_no_route_is_spelled_elsewhere():
    files = {str(f).partition("/src/splitrig/")[2]: f for f in PACKAGES.glob("*/src/**/*.py")}
    found = {name: routes for name, f in files.items() if (routes := routes_in(f.read_text()))}
    assert {name: routes for name, routes in found.items() if not name.startswith(ALLOWED)} == {}
    assert [place for place in ALLOWED if not any(name.startswith(place) for name in found)] == []
