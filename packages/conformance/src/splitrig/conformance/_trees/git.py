"""Reads a user's git checkout of SGLang, and checks its commits out somewhere else."""

import os
import shutil
import subprocess
from pathlib import Path

from splitrig.envhelpers import InputError, UnfitError


def git(folder: Path, *args: str | Path, fine: tuple[int, ...] = (0,)) -> str:
    """Return the output of a git command, or raise ``InputError`` with its complaint.

    It runs none of the user's hooks, and no variable can point it at another repository.
    """
    if not shutil.which("git"):
        raise UnfitError("git is not on the PATH; install it to name a revision")
    elsewhere = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(elsewhere)}
    done = subprocess.run(
        ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", "-C", folder, *args],
        env=env | {"LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode not in fine:
        raise InputError(f"git {args[0]} failed in {folder}: {done.stderr.strip():.500}")
    return done.stdout.strip()


def check_out(clone: Path, commit: str) -> None:
    """Check a commit out in a clone of ours. Git itself would let missing files pass."""
    git(clone, "checkout", "--quiet", "--force", "--detach", commit)
    if git(clone, "ls-files", "--deleted"):
        raise InputError(
            f"your repository lacks files of {commit:.12}, as a partial clone does; fetch them "
            "with `git fetch --refetch --no-filter`"
        )


class Checkout:
    """The user's repository, which tracks SGLang's package in ``package``. It is only read."""

    def __init__(self, package: Path) -> None:
        self.package = package

    def commit(self, revision: str) -> str | None:
        """Return the commit that a revision names, or None if there is no such."""
        name = f"{revision}^{{commit}}"
        asked = ("rev-parse", "--verify", "--quiet", "--end-of-options", name)
        return git(self.package, *asked, fine=(0, 1, 128)) or None

    def describe(self, commit: str) -> str:
        """Return the short name and the subject of a commit."""
        return git(self.package, "log", "-1", "--no-show-signature", "--format=%h %s", commit)

    def descends(self, commit: str, ancestor: str) -> bool:
        """Tell whether one commit has the other in its history."""
        return git(self.package, "merge-base", commit, ancestor, fine=(0, 1)) == ancestor

    def clone(self, folder: Path, *commits: str) -> Path:
        """Make a repository in ``folder`` that has these commits, and check the first one out.

        It borrows the user's objects, and writes nothing to their repository, as ``git worktree``
        would. Return the folder of its package ``sglang``.
        """
        top = git(self.package, "rev-parse", "--show-toplevel")
        git(
            self.package,
            "clone",
            "--quiet",
            "--shared",
            "--no-checkout",
            "--origin=origin",
            top,
            folder,
        )
        git(
            folder, "fetch", "--quiet", "--update-shallow", "origin", *commits
        )  # from a shallow one
        check_out(folder, commits[0])
        return folder / git(self.package, "rev-parse", "--show-prefix")
