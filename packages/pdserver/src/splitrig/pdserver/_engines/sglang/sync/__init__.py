"""The plugin with which engines report a trainer's calls, and bridge its gaps with SGLang.

Engines write into a folder that they share with splitrig, where ``journal`` reads. The other files
here run inside the engine's interpreter, which may be Python 3.10 without splitrig installed.
"""

import json
import os
from pathlib import Path

from splitrig.pdserver import hooks
from splitrig.pdserver._engines.sglang.sync import middleware, received

SETTINGS = "SPLITRIG_SYNC"  # JSON: the folder, the engine's role, and which bridges are on


@hooks.plugin("splitrig_sync")
def register() -> None:
    """Wrap the engine's HTTP app, and have decode save the tensors that are broadcast to it."""
    if not (given := os.environ.get(SETTINGS)):
        return
    settings = json.loads(given)
    folder = Path(settings.pop("folder"))
    hooks.after(
        lambda app, _owner: middleware.Middleware(app, folder, **settings),
        "fastapi.applications.FastAPI.build_middleware_stack",
    )
    if settings["role"] == "decode":
        received.register(folder)
