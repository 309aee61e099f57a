"""Plants the faults of ``pd_faults`` and ``elastic_pd`` from outside, on any engine."""

from splitrig.pdserver import Client
from splitrig.pdserver._fleet import fleet as _fleet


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
