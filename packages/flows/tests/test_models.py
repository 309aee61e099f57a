"""Model preparation, with the real Hub client against a stub of the Hub."""

import contextlib
import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from trainer_stubs import serving

from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows._assets.models import locate_model, prepare_model

NAME = "org/tiny"
REVISION = "ab" * 20
INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
NEEDED = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": '{"name": "é"}'.encode(),
    INDEX: json.dumps({"weight_map": {"a": FIRST, "b": SECOND}}).encode(),
    FIRST: safetensors.numpy.save({"a": numpy.zeros(8, "f4")}),
    SECOND: safetensors.numpy.save({"b": numpy.ones(8, "f4")}),
}
UNNEEDED = ("README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json")
DAMAGE = {
    "absent": lambda path: path.unlink(),
    "dangling": lambda path: (path.unlink(), path.symlink_to("gone")),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-4]),
    "lfs": lambda path: path.write_bytes(b"version https://git-lfs.github.com/spec/v1\n"),
}


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def write(directory, files=NEEDED):
    directory.mkdir(exist_ok=True)
    for name, data in files.items():
        (directory / name).write_bytes(data)
    return directory


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    files = NEEDED | dict.fromkeys(UNNEEDED, b"x")
    hub = SimpleNamespace(files=files, requests=[], fetched=[], corrupt=None, status=200)
    hub.before_download = lambda: None

    def reply(path, body):
        hub.requests.append(path)
        if hub.status != 200:
            return hub.status, b"{}", {}
        if path.partition("?")[0] == f"/api/models/{NAME}":
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return 200, json.dumps({"id": NAME, "sha": REVISION, "siblings": siblings}).encode(), {}
        name = path.removeprefix(f"/{NAME}/resolve/{REVISION}/")
        if name not in files:
            return 404, b"{}", {"X-Error-Code": "RepoNotFound"}
        data = files[name]
        digest = hashlib.new("sha256" if name.endswith("safetensors") else "sha1", data)
        if body is not None:
            hub.before_download()
            hub.fetched.append(name)
        if name == hub.corrupt:
            data = data[:-1] + b"!"
        return 200, data, {"ETag": f'"{digest.hexdigest()}"', "X-Repo-Commit": REVISION}

    with serving(reply) as url:
        hub.environ = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": url, "HF_TOKEN": "hf_stub"}
        hub.prepare = lambda progress=None, name=NAME, **extra: prepare_model(
            name, progress, hub.environ | extra
        )
        yield hub


def test_fetches_only_what_is_needed_and_then_needs_no_network(hub, tmp_path):
    assert locate_model(NAME, hub.environ).is_relative_to(tmp_path / "hub")
    assert not hub.requests
    lines = []
    model = hub.prepare(lines.append)
    assert {path.name: path.read_bytes() for path in model.iterdir()} == NEEDED
    assert f"fetching {NAME}: {SECOND}" in lines
    hub.requests.clear()
    assert hub.prepare() == hub.prepare(HF_HUB_OFFLINE="1") == model
    assert locate_model(NAME, hub.environ) == model
    assert not hub.requests


@pytest.mark.parametrize("damage", [*DAMAGE.values(), flip_a_bit], ids=[*DAMAGE, "one bit"])
def test_a_damaged_shard_is_named_offline_and_mended_online(hub, damage):
    model = hub.prepare()
    damage(model / SECOND)
    hub.fetched.clear()
    with pytest.raises(UnfitError, match=f"incomplete .*{SECOND}.*HF_HUB_OFFLINE"):
        hub.prepare(HF_HUB_OFFLINE="1")
    assert (hub.prepare() / SECOND).read_bytes() == NEEDED[SECOND]
    assert set(hub.fetched) <= {SECOND}


@pytest.mark.parametrize("damage", [DAMAGE["absent"], flip_a_bit])
def test_a_damaged_tokenizer_is_mended(hub, damage):
    damage(hub.prepare() / "tokenizer.json")
    assert (hub.prepare() / "tokenizer.json").read_bytes() == NEEDED["tokenizer.json"]


def test_a_corrupt_download_is_never_published(hub):
    hub.corrupt = SECOND
    with pytest.raises(UnfitError, match=f"{SECOND} does not match its SHA-256"):
        hub.prepare()
    assert not locate_model(NAME, hub.environ).exists()


def test_two_at_once_fetch_each_file_once(hub, tmp_path):
    waiting = threading.Event()
    hub.before_download = lambda: waiting.wait(60)

    def progress(line):
        if line.startswith("waiting for another process"):
            waiting.set()

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(hub.prepare, [progress] * 2)
    assert waiting.is_set()
    assert first == second
    assert sorted(hub.fetched) == sorted(NEEDED)


def test_what_cannot_be_fetched_says_why(hub):
    with pytest.raises(UnfitError, match=r"not cached .* HF_HUB_OFFLINE"):
        hub.prepare(HF_HUB_OFFLINE="true")
    assert not hub.requests
    with pytest.raises(InputError, match="no model on the Hub named org/typo"):
        hub.prepare(name="org/typo")
    del hub.files[INDEX]
    with pytest.raises(InputError, match="no safetensors weights"):
        hub.prepare()
    hub.status = 403
    with pytest.raises(UnfitError, match=r"cannot fetch org/tiny .*403"):
        hub.prepare()


@pytest.mark.parametrize("name", ["", "/no/such/model", "./typo", "a/b/c", "x" * 5000])
def test_a_wrong_path_is_not_taken_for_a_hub_name(name):
    with pytest.raises(InputError, match="neither a directory nor a Hub name"):
        locate_model(name, {})


def test_a_local_directory_is_used_in_place(tmp_path):
    model = write(tmp_path / "my model")
    assert prepare_model(str(model), environ={}) == locate_model(model, {}) == model


@pytest.mark.parametrize("file", [SECOND, "config.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_an_incomplete_directory_names_the_file(tmp_path, damage, file):
    DAMAGE[damage](write(tmp_path) / file)
    with pytest.raises(InputError, match=f"incomplete: .*{file}"):
        prepare_model(tmp_path, environ={})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_is_given_to_the_engines_as_utf8(tmp_path, encoding):
    saved = {n: d.decode().encode(encoding) if n.endswith("json") else d for n, d in NEEDED.items()}
    model = write(tmp_path / "model", saved)
    environ = {"HF_HOME": str(tmp_path)}
    view = prepare_model(model, environ=environ)
    assert {path.name: path.read_bytes() for path in view.iterdir()} == NEEDED
    assert {path.name: path.read_bytes() for path in model.iterdir()} == saved
    assert prepare_model(model, environ=environ) == view
    (model / "config.json").write_bytes('{"edited": 1}'.encode(encoding))
    assert (prepare_model(model, environ=environ) / "config.json").read_text() == '{"edited": 1}'


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(sorted(NEEDED)), st.integers(0, 999), st.binary(max_size=3))
def test_any_damage_is_refused_cleanly_or_leaves_a_model_that_loads(
    tmp_path_factory, name, place, noise
):
    data = NEEDED[name]
    place %= len(data)
    home = tmp_path_factory.getbasetemp()
    model = write(home / "damaged", NEEDED | {name: data[:place] + noise + data[place + 1 :]})
    with contextlib.suppress(InputError):
        model = prepare_model(model, environ={"HF_HOME": str(home)})
        assert isinstance(json.loads((model / "config.json").read_text()), dict)
        assert (model / SECOND).stat().st_size == len(NEEDED[SECOND])
