"""Runs ``pd_faults`` and ``elastic_pd``, and plants their faults from outside, on any engine."""

from fleet_support import fleet_environ

from splitrig.flows._core.flow import find_flow
from splitrig.flows._core.parameters import Options
from splitrig.flows._core.runner import execute
from splitrig.flows._record.result import to_json
from splitrig.flows._record.store import plain
from splitrig.pdserver import Client
from splitrig.pdserver._fleet import fleet as _fleet


def run_flow(name, folder, listener=lambda event: None, **options):
    options = Options(profile="cpu", runs_dir=folder / "runs", **options)
    flow, environ = find_flow(name), fleet_environ(folder)
    return to_json(execute(flow, options, environ, lambda event: listener(plain(event)))[0])


def failures(result):
    return {c["name"]: c["evidence"]["summary"] for c in result["checks"] if not c["ok"]}


def decode_restarts_on(other_weights, model):
    """A listener under which the restarted decode, and nobody else, loads ``other_weights``."""
    weights, kept = model / "model.safetensors", model / "kept"

    def listen(event):
        if event["event"] == "step" and event["text"] == "restart decode-0":
            weights.rename(kept)
            weights.symlink_to(other_weights)
        elif event["event"] == "step" and kept.exists():
            kept.replace(weights)

    return listen


def joiner_never_serves(monkeypatch, patience):
    """A listener that pauses the new engine the moment that it has passed its health check."""
    urls = {}

    def listen(event):
        if event["event"] == "process":
            urls[event["name"]] = event.get("url")
        elif event["event"] == "healthy" and event["name"] == "decode-1":
            monkeypatch.setattr(_fleet, "FIRST_TOKEN_SECONDS", patience)
            Client(urls["decode-1"]).post("/pause_generation", {"mode": "in_place"})

    return listen
