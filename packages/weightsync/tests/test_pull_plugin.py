import ast
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from weightsync_kit import SHARD, Run

from splitrig.weightsync import _sglang_plugin, plugin_environment
from splitrig.weightsync._sglang_plugin import handle


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path, 2)


def ask(run, version=1, environ=None, **changes):
    body = {
        "source_dir": str(run.source),
        "local_checkpoint_dir": str(run.local),
        "target_version": version,
    }
    environ = plugin_environment(run.source, run.local) | (environ or {})
    return handle(body | changes, run.base, environ)


def refusal(answer):
    status, reply = answer
    assert (status, reply["success"]) == (400, False)
    return reply["message"]


def test_pulls_whatever_python_the_engine_has(run):
    (run.root / "numpy.py").write_text("raise SystemExit('the numpy of the engine')")
    foreign = {"PYTHONHOME": str(run.root), "PYTHONPATH": str(run.root)}
    assert ask(run, 2, foreign) == (200, {"success": True, "message": "Success."})
    run.assert_at(2)


def test_a_failed_pull_answers_with_its_cause(run, monkeypatch):
    assert refusal(ask(run, 3)) == f"version 3 is not published: there is no {run.published(3)}"
    monkeypatch.setattr(sys, "executable", "/no/python")
    assert "No such file" in refusal(ask(run, 1))


def test_only_the_given_directories_are_touched(run):
    run.local.mkdir()
    (run.local / "out").symlink_to(run.root)
    for path in (f"{run.local}-2", f"{run.local}/../x", f"{run.local}/out/x", str(run.base)):
        assert "is outside" in refusal(ask(run, local_checkpoint_dir=path))
    assert "is outside" in refusal(ask(run, source_dir=str(run.root)))
    (run.published(1) / SHARD).rename(run.root / SHARD)
    (run.published(1) / SHARD).symlink_to(run.root / SHARD)
    assert "links outside" in refusal(ask(run))
    assert not list(run.root.glob("*/.weight_sync"))


def test_a_malformed_request(run):
    for version in ("1", 1.0, True, None):
        assert "integer" in refusal(ask(run, version))
    assert "null" in refusal(ask(run, source_dir="\0"))
    assert "send {" in refusal(handle([], run.base, plugin_environment(run.source, run.local)))


def test_it_is_off_by_default(run):
    assert "is off" in refusal(handle({}, run.base, {}))


def test_loading_it_imports_only_the_standard_library():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["sglang.srt.plugins"]["splitrig_pull_weights"]
    script = (
        "import pkgutil, sys; before = set(sys.modules); pkgutil.resolve_name(sys.argv[1])();"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, target], text=True).split()
    assert set(loaded) - sys.stdlib_module_names - {"__mp_main__"} == {"splitrig"}


def test_the_file_stands_alone_on_python_3_10():
    source = Path(_sglang_plugin.__file__).read_text()
    ast.parse(source, feature_version=(3, 10))
    subprocess.run([sys.executable, "-I", "-S", _sglang_plugin.__file__], check=True)


ON_SGLANGS_APP = """
import sys, types
from fastapi.testclient import TestClient
from sglang.srt.entrypoints import http_server
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.utils.auth import add_api_key_middleware
from splitrig.weightsync._sglang_plugin import register

base, source, local = sys.argv[1:]
http_server.launch_server = lambda server_args: None
register()
HookRegistry.apply_hooks()
arguments = types.SimpleNamespace(model_path=base)
http_server.launch_server(arguments)
arguments.model_path = "/after/a/reload"
http_server.launch_server(arguments)  # the route exists now, so the plugin stands aside
assert [getattr(it, "path", "") for it in http_server.app.routes].count("/pull_weights") == 1

add_api_key_middleware(http_server.app, api_key="user", admin_api_key="admin")
client = TestClient(http_server.app)
body = {"source_dir": source, "local_checkpoint_dir": local, "target_version": 2}
for key, sent, status in (
    ("user", {"json": body}, 401),
    ("admin", {"content": "{"}, 400),
    ("admin", {"json": body}, 200),
):
    reply = client.post("/pull_weights", headers={"Authorization": f"Bearer {key}"}, **sent)
    assert reply.status_code == status, reply.text
"""


@pytest.mark.e2e
@pytest.mark.timeout(600)
def test_on_sglangs_own_app_behind_its_admin_key(run):
    subprocess.run(
        [sys.executable, "-c", ON_SGLANGS_APP, run.base, run.source, run.local],
        env=os.environ | plugin_environment(run.source, run.local),
        check=True,
    )
    run.assert_at(2)
