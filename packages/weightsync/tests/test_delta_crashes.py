"""Kill a pull before each of its steps in turn. soak_pull_kills.py kills at random instead."""

import subprocess
import sys
from pathlib import Path

import pytest
from weightsync_kit import ENCODINGS, Run

from splitrig.weightsync import _codec

# In a process of its own, because forking is unsafe under pytest's threads.
KILL_AT_EVERY_STEP = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from weightsync_kit import Run
from splitrig.weightsync import pull

run = Run(Path(sys.argv[1]), encoding=sys.argv[2])
start, target = (int(word) if word.isdigit() else None for word in sys.argv[3:])
os.fsync = lambda _: None  # a kill cannot tell
os.sched_getaffinity = lambda _: {0}  # one thread, so that steps come in one order

def die_at(step):
    steps = itertools.count()
    def hook(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.remove", "os.rename")) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for step in itertools.count():
    shutil.rmtree(run.local, ignore_errors=True)
    if start is not None:
        run.pull(start)
    if not (pid := os.fork()):
        die_at(step)
        pull(run.base, run.source, run.local, target)
        os._exit(0)
    status = os.waitpid(pid, 0)[1]
    state = run.local / ".weight_sync/state.json"
    if state.exists():  # slime's reader would believe it
        run.assert_at(int(state.read_text().split('"')[3]))
    run.pull((target, start or 0, 3)[step % 3])
    if status != signal.SIGKILL:
        assert status == 0
        print(step)
        break
"""


@pytest.mark.parametrize(
    ("encoding", "start", "target"),
    [*((encoding, 1, 2) for encoding in ENCODINGS), ("xor", None, 1), ("xor", 2, 0)],
)
def test_a_pull_after_a_killed_pull_is_exact(tmp_path, encoding, start, target):
    done = subprocess.run(
        [sys.executable, "-c", KILL_AT_EVERY_STEP, tmp_path, encoding, str(start), str(target)],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) >= 10


def test_ctrl_c_in_the_middle_of_a_patch(tmp_path, monkeypatch):
    def interrupted(*job):
        apply_xor(*job)
        raise KeyboardInterrupt

    run, apply_xor = Run(tmp_path), _codec.apply_xor
    run.pull(1)
    with monkeypatch.context() as patch:
        patch.setattr(_codec, "apply_xor", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run.pull(2)
    assert run.pull(2).rebuilt == "the last pull did not finish"
