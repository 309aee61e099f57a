"""Fetches a released SGLang into the cache, to be run among the libraries that are installed."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from splitrig.envhelpers import InputError
from splitrig.pdserver.seams import nearest_release

VERSION = re.compile(r"v?(\d+\.\d+\.\d+(?:\.post\d+|rc\d+)?)")


def fetch_release(
    version: str, python: str, environ: Mapping[str, str], progress: Callable[[str], None]
) -> Path:
    """Return a folder with this version's package ``sglang``, in a build that suits ``python``."""
    ask = [python, "-c", "import sys; print(sys.implementation.cache_tag)"]
    tag = subprocess.run(ask, capture_output=True, text=True, check=True).stdout.split()[-1]
    cache = Path(environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "splitrig", "sglang")
    if (folder := cache / f"{version}-{tag}").exists():
        return folder
    progress(f"fetching SGLang {version} into {folder}")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as draft:
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-input"]
        pip += ["--no-deps", "--no-compile", "--only-binary=:all:", "--target", f"{draft}/whole"]
        wanted = [f"sglang=={version}", *nearest_release(version).also_needs]
        env = {**environ, "PIP_CONSTRAINT": os.devnull}  # which may hold SGLang to another version
        done = subprocess.run([*pip, *wanted], env=env, capture_output=True)
        if done.returncode:  # pip's words may hold the index's password
            raise InputError(
                f"pip could not fetch SGLang {version}; `pip download --no-deps {wanted[0]}` "
                "says why. --against also takes a checkout"
            )
        if not folder.exists():  # another run may have been quicker
            Path(draft, "whole").rename(folder)
    return folder
