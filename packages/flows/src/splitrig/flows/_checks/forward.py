"""The reference for a fleet's logprobs: a float32 Transformers forward pass, in its own process.

``--jobs`` holds ``{"checkpoints": {label: directory}, "sequences": [{"input_ids", "output_ids",
"temperature"}]}``. ``--out`` gets, for each label, one list of output logprobs for each sequence.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any


def wait_for(path: Path | None) -> None:
    """Hold a process that started early until its owner, who also ends it, creates ``path``."""
    while path is not None and not path.exists():
        time.sleep(0.05)


def load_model(directory: Path, device: str) -> Any:
    """Load a checkpoint in float32, refusing one that leaves any weight at its random start."""
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, local_files_only=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{directory} lacks {len(missing)} tensors, such as {missing[0]}")
    return model.to(device).eval()


def output_logprobs(
    model: Any, input_ids: list[int], output_ids: list[int], temperature: float
) -> list[float]:
    """The logprob of each output token. SGLang does not scale the logits of a greedy request."""
    import torch

    if not output_ids:
        return []
    tokens = torch.tensor([input_ids + output_ids], device=model.device)
    count = len(output_ids)
    with torch.inference_mode():
        logits = model(tokens[:, :-1], logits_to_keep=count, use_cache=False).logits[0, -count:]
        logprobs = (logits / (temperature or 1.0)).log_softmax(-1)
        return list(logprobs.gather(-1, tokens[0, -count:, None])[:, 0].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(prog="splitrig.flows._checks.forward", description=__doc__)
    parser.add_argument("--jobs", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--go", type=Path, help="import, then read the jobs once this file exists")
    args = parser.parse_args()

    # Most of this process's time is these imports; they overlap with the fleet's start.
    import transformers.modeling_utils
    import transformers.models.auto.modeling_auto

    transformers.logging.disable_progress_bar()
    wait_for(args.go)
    jobs = json.loads(args.jobs.read_bytes())
    results = {}
    for label, directory in jobs["checkpoints"].items():
        model = load_model(Path(directory), args.device)
        results[label] = [
            output_logprobs(model, job["input_ids"], job["output_ids"], job["temperature"])
            for job in jobs["sequences"]
        ]
        del model
    draft = args.out.with_name(f"{args.out.name}.tmp")
    draft.write_text(json.dumps(results))
    draft.replace(args.out)


if __name__ == "__main__":
    main()
