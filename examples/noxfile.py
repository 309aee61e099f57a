"""A session for each flow. The Python that runs nox needs splitrig, without any extra."""

import os
from pathlib import Path

import nox

from splitrig.flows import list_flows

# In a repository of your own, make the default splitrig's git URL or the URL of its wheel.
URL = os.environ.get("SPLITRIG_URL", Path(__file__).parents[1].as_uri())

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["comes_back"]


def run_flow(session: nox.Session) -> None:
    """Install what this call needs on this host, then run the flow."""
    flow, flags = ["splitrig", "run", session.name], session.posargs
    session.install(f"splitrig @ {URL}")
    if "--help" not in flags:
        extras = session.run_install(*flow, "--print-extras", *flags, silent=True, stderr=None)
        if extras and extras.strip():
            session.install(f"splitrig[{extras.strip()}] @ {URL}", silent=False)
    # The run then ends if nox is killed or interrupted, and has time to write its record.
    env = {"SPLITRIG_OWNER_PID": str(os.getpid())}
    session.run(*flow, *flags, env=env, interrupt_timeout=0, terminate_timeout=60)


for name in list_flows():
    nox.session(name=name)(run_flow)
