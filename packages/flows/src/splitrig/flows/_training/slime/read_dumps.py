"""Follow slime's dumps of its rollouts and training steps, and write a line of JSON for each step.

This file is run by its path in slime's interpreter, which has the torch that wrote them. Its
arguments are the file to write, the file whose presence says that slime has ended, the time up to
which dumps are an earlier run's, and for each step the patterns of its two dumps.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any


def joined(rolled: dict[str, Any], trained: dict[str, Any], reward: float) -> dict[str, Any]:
    """Merge a sample's entries in the two dumps into the fields of a ``Sample``.

    Masked tokens, which the engines did not generate, are left out of the logprobs.
    """
    kept = [at for at, mask in enumerate(trained["loss_masks"].tolist()) if mask]
    own, experts = trained["log_probs"].tolist(), rolled.get("rollout_routed_experts")
    return {
        "question": str(rolled["prompt"]),
        "response": rolled["response"],
        "reward": reward,
        "weight_versions": rolled["weight_versions"],
        "token_ids": rolled["tokens"],
        "generated": rolled["response_length"],
        "engine_logprobs": [rolled["rollout_log_probs"][at] for at in kept],
        "trainer_logprobs": [own[at] for at in kept],
        "places": kept,
        "experts": None if experts is None else experts.reshape(-1).tolist(),
    }


def found(pattern: str, after: int) -> Path | None:
    """Return the dump that a pattern stands for, if one was written ``after`` this time, in ns."""
    return next((file for file in matching(pattern) if file.stat().st_mtime_ns > after), None)


def matching(pattern: str) -> list[Path]:
    """Return the files that a pattern stands for. Only its last part may have a wildcard."""
    return list(Path(pattern).parent.glob(Path(pattern).name))


def _step(patterns: tuple[str, str], ended: Path, after: int) -> list[dict[str, Any]] | None:
    """Wait for one step's dumps, and return its samples. Return None if slime ends without them."""
    import torch

    while True:
        final = ended.exists()
        if all(files := [found(pattern, after) for pattern in patterns]):
            try:
                rolled, trained = (
                    torch.load(file, weights_only=False) for file in filter(None, files)
                )
                break
            except Exception:  # a file that is cut short raises errors of many kinds
                if final:  # else slime is still writing
                    raise
        elif final:
            return None
        time.sleep(0.05)
    samples = []
    for each in trained["samples"]:
        sample = rolled["samples"][at := each["rollout_position"]]
        reward = sample["reward"]
        if not isinstance(reward, int | float):  # several, of which slime has picked one
            reward = trained["raw_reward"][at]
        samples.append(joined(sample, each, float(reward)))
    return samples


def main() -> None:
    """Convert each step's dumps as they appear."""
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    target, ended, after, *patterns = sys.argv[1:]
    with Path(target).open("w") as file:
        for pair in zip(patterns[::2], patterns[1::2], strict=True):
            if (samples := _step(pair, Path(ended), int(after))) is None:
                return
            print(json.dumps(samples), file=file, flush=True)


if __name__ == "__main__":
    main()
