"""A Hugging Face Hub on loopback, for the real client."""

import contextlib
import hashlib
import json
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from trainer_stubs import serving

REVISION = "ab" * 20


@contextlib.contextmanager
def stub_hub(home, repo, files):
    """Serve one repository, such as ``models/org/name``, with the caches below ``home``."""
    hub = SimpleNamespace(files=files, requests=[], fetched=[], corrupt=None, status=200)
    hub.listing = {}

    def reply(path, body):
        hub.requests.append(path)
        if hub.status != 200:
            return hub.status, b"{}", {}
        sizes = [{"rfilename": n, "size": len(data)} for n, data in files.items()]
        if path.startswith(f"/api/{repo}"):
            listing = {"id": repo, "sha": REVISION, "siblings": sizes} | hub.listing
            return 200, json.dumps(listing).encode(), {}
        name = path.removeprefix(f"/{repo.removeprefix('models/')}/resolve/main/")
        if name not in files:
            return 404, b"{}", {"X-Error-Code": "RepoNotFound"}
        data = files[name]
        digest = hashlib.new("sha256" if name.endswith("safetensors") else "sha1", data)
        if body is not None:
            hub.fetched.append(name)
        if name == hub.corrupt:
            data = data[:-1] + b"!"
        return 200, data, {"ETag": f'"{digest.hexdigest()}"', "X-Repo-Commit": REVISION}

    with serving(reply) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("HF_TOKEN", "hf_stub")
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            patch.setattr(constants, name, value)
        yield hub
