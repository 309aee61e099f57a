"""An interpreter for each SGLang release that splitrig knows."""

from pathlib import Path

from ci import venvs


def interpreters() -> dict[str, Path]:
    engine = [*venvs.pinned(), "sglang==0.5.23", "sglang-router"]
    installs = {
        "0.5.15.post1": [
            [*venvs.pinned(venvs.CONSTRAINTS / "slime-sglang.txt"), "--group=slime-sglang"]
        ],
        "0.5.23": [engine],
        # 1.0.1 does not resolve whole, for want of a kernel wheel, so it is laid over 0.5.23's
        # requirements. That is enough for its parser.
        "1.0.1": [[*engine, "blake3", "meteorjson"], ["--no-deps", "sglang==1.0.1"]],
    }
    return {
        version: venvs.build(f"contracts-{version}", *steps) / "python"
        for version, steps in installs.items()
    }
