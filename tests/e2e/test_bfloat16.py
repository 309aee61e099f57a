"""In bfloat16 the engines' checksums are the proof. test_ray_launcher.py shows it passing."""

import planted
import pytest
from driving import finished

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(900)]


def test_the_checksum_proof_fails_with_one_stale_engine(tmp_path):
    env = planted.stale_weights(tmp_path / "plugin", "decode")
    dtypes = [f"--{role}-arg=--dtype bfloat16" for role in ("prefill", "decode")]
    short = "--train-arg=--max-new-tokens 4"
    run = finished(tmp_path, "run", "external_pd", "--profile=cpu", *dtypes, short, env=env)
    assert run.result["error"] is None, run.stderr
    red, *others = [check for check in run.result["checks"] if not check["ok"]]
    assert {check["name"] for check in others} <= {"trainer_agrees"}  # rounding may hide the steps
    assert (red["name"], red["evidence"]["method"]) == ("serves_new_weights", "weights_checker")
    assert red["evidence"]["summary"].startswith("decode-0 still holds")
    assert red["evidence"]["tensors_changed"]["prefill-0"] > 0
