"""What is read from slime: its dumps, and why it ended."""

from pathlib import Path

import numpy as np
import pytest

from splitrig.flows._training.slime import dumps
from splitrig.flows._training.slime.failure import cause_in
from splitrig.flows._training.slime.read_dumps import found, joined

THROUGH_RAY = """\
(Actor pid=7) Traceback (most recent call last):
(Actor pid=7)   File "/s/slime/early.py", line 1, in try_it
(Actor pid=7)     import optional
(Actor pid=7) ImportError: harmless
Traceback (most recent call last):
  File "/s/train.py", line 9, in <module>
    train(args)
ray.exceptions.RayTaskError(AssertionError): ray::Actor.train() (pid=7, ip=127.0.0.1)
  File "/s/slime/actor.py", line 5, in train
    step()
  File "/s/slime/model.py", line 902, in step
    assert metrics["train/gap"] <= limit, f"{limit=} {log_dict=}"
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
AssertionError: limit=0.1 log_dict={'train/loss': 0.5, 'train/gap': 2.25, 'train/step': 1}
(Manager pid=8) Traceback (most recent call last):
(Manager pid=8)   File "/s/slime/late.py", line 2, in send
(Manager pid=8) ConnectionError: the driver has gone
Exception ignored in: <function Writer.__del__>
Traceback (most recent call last):
  File "/s/slime/writer.py", line 3, in __del__
BrokenPipeError: closed
"""
THROUGH_TORCHRUN = """\
[rank0]: Traceback (most recent call last):
[rank0]:   File "/m/megatron/build.py", line 3, in build
[rank0]:     layer()
[rank0]: some.where.ShapeError: 3 is not 4
[rank1]: Traceback (most recent call last):
[rank1]:   File "/torch/c10d.py", line 5, in barrier
[rank1]:     work.wait()
[rank1]: RuntimeError: Connection closed by peer [127.0.0.1]:14217
Traceback (most recent call last):
  File "/torch/api.py", line 386, in launch
    raise ChildFailedError(
torch.errors.ChildFailedError:
"""


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            THROUGH_RAY,
            "slime's assertion failed at slime/model.py:902: "
            "`assert metrics[\"train/gap\"] <= limit` 'train/gap': 2.25, limit=0.1",
        ),
        (THROUGH_TORCHRUN, "slime raised ShapeError at /m/megatron/build.py:3: 3 is not 4"),
        ("Killed\n" + "  indented\n" * 20000, None),
    ],
    ids=["ray", "torchrun", "no traceback"],
)
def test_the_cause_is_the_exception_and_not_its_wrapper(tmp_path, log, cause):
    (tmp_path / "log").write_text(log)
    assert cause_in(tmp_path / "log", Path("/s")) == cause


def test_tokens_that_no_engine_generated_are_left_out():
    rolled = {"prompt": "p", "response": "r", "reward": 1, "weight_versions": ["2"]}
    rolled |= {"tokens": [5, 6, 7, 8], "response_length": 3, "rollout_log_probs": [-1, 0, -3]}
    trained = {"loss_masks": np.array([1, 0, 1]), "log_probs": np.array([-1.5, -9, -3.5])}
    sample = joined(rolled, trained, 1.0)
    assert (sample["engine_logprobs"], sample["trainer_logprobs"]) == ([-1, -3], [-1.5, -3.5])
    assert sample["places"] == [0, 2]


def test_the_dumps_are_found_where_the_user_sends_them(tmp_path):
    ours = dumps.flags(tmp_path / "{odd} [name]")
    assert dumps.patterns(ours, 2)[0] == f"{tmp_path}/{{odd}} [name]/rollout_data/2.pt"
    (tmp_path / "2_3.pt").touch()
    own = {"--save-debug-train-data": [f"{tmp_path}/{{rollout_id}}_{{rank}}.pt"]}
    pattern, written = dumps.patterns(ours | own, 2)[1], (tmp_path / "2_3.pt").stat().st_mtime_ns
    assert (found(pattern, 0), found(pattern, written)) == (tmp_path / "2_3.pt", None)
    assert dumps.patterns(ours | {"--dump-details": ["/d"]}, 0)[1] == "/d/train_data/0.pt"
