"""Faults to plant in real SGLang, by a plugin that only these tests put on its path."""

import os
import sys
from pathlib import Path

VARIABLE = "PLANTED_STALE_ROLE"


def stale_weights(folder, role, refuses=False):
    """An environment in which these roles keep their old weights, and report success or refuse."""
    from splitrig.pdserver._engines.sglang.overlay import write_overlay
    from splitrig.pdserver.seams import Plugin

    plugin = Plugin("planted_fault", Path(__file__), {"sglang.srt.plugins": "register"})
    write_overlay(folder, [plugin])
    return {"PYTHONPATH": str(folder), VARIABLE: role, "PLANTED_REFUSAL": "no" * refuses}


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if "--disaggregation-mode" in sys.argv:  # spawned workers inherit the answer
        role = sys.argv[sys.argv.index("--disaggregation-mode") + 1]
        os.environ["PLANTED_OWN_ROLE"] = role
    if os.environ.get("PLANTED_OWN_ROLE") in os.environ[VARIABLE].split():
        refusal = os.environ["PLANTED_REFUSAL"]
        for method in ("update_weights_from_disk", "load_weights_from_distributed"):
            HookRegistry.register(
                "sglang.srt.model_executor.model_runner_components.weight_updater"
                f".WeightUpdater.{method}",
                lambda *args, **kwargs: (
                    not refusal,
                    refusal or "Succeeded to update model weights.",
                ),
                HookType.REPLACE,
            )


# Appended to a copy of SGLang's prefill side: the KV of one token is sent in place of another's.
WRONG_PAGE = """

def _plant(sender):
    right = sender.send

    def send(self, kv_indices, *args, **kwargs):
        kv_indices = kv_indices.copy()
        kv_indices[-1] = kv_indices[len(kv_indices) // 2]
        return right(self, kv_indices, *args, **kwargs)

    sender.send = send


from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender
from sglang.srt.disaggregation.nixl.conn import NixlKVSender

_plant(MooncakeKVSender)
_plant(NixlKVSender)
"""
