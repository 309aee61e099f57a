"""Train by GRPO against a running fleet, and update its engines after each step."""

import argparse
import math
import signal
import sys
import time
import typing
from pathlib import Path

from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows._assets.models import prepare_model
from splitrig.flows._training.grpo.fleet import RemoteFleet
from splitrig.flows._training.grpo.loop import Loop
from splitrig.flows._training.grpo.policy import Policy, SimPolicy
from splitrig.flows._training.prompts.read import read_prompts
from splitrig.flows._training.schedule import Sync
from splitrig.pdserver import FleetError, RequestError
from splitrig.weightsync import DeltaError

_FAILURES = (FleetError, RequestError, DeltaError, FloatingPointError, OSError)
DEFAULT_NEW_TOKENS = {"cpu": 16, "cuda": 512}


def parse(argv: list[str] | None) -> argparse.Namespace:
    """Parse and validate the trainer's command line."""
    parser = argparse.ArgumentParser(prog="splitrig.flows._training.grpo", description=__doc__)
    add = parser.add_argument
    add("--router", required=True, help="the URL that rollouts are sent to")
    add("--engine", required=True, action="append", help="an engine's URL; repeatable")
    add("--model", type=path, required=True, help="the checkpoint that the engines started from")
    add("--prompts", type=path, required=True)
    add("--delta-dir", type=path, required=True, help="where versions are published")
    add("--local-checkpoint-dir", type=path, required=True, help="where the engines apply them")
    add("--export-dir", type=path, required=True, help="gets v<N>/; the last two are kept")
    add("--events", type=path, required=True, help="a JSONL file to append to")
    add("--sync", choices=typing.get_args(Sync), default="delta")
    add("--backend", choices=("gloo", "nccl"), default="gloo", help="of --sync distributed")
    add("--address", default="127.0.0.1", help="at which the engines reach this host")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--offload", action="store_true", help="keep the optimizer in host memory")
    add("--policy", choices=("torch", "sim"), default="torch")
    add("--rollouts", type=int, default=3)
    add("--max-new-tokens", type=int, help=f"default: {DEFAULT_NEW_TOKENS}")
    add("--lr", type=float, help="default: 1/5000 of the weights' root mean square")
    add("--seed", type=int, default=42, help="of the prompts' order")
    add("--timeout", type=float, default=600.0, help="seconds for one call to the fleet")
    add("--learn", action="store_true", help="reward the task of splitrig run --learn")
    add("--go", type=path, help="load, then start once this file exists")
    args = parser.parse_args(argv)
    if args.max_new_tokens is None:
        args.max_new_tokens = DEFAULT_NEW_TOKENS[args.device]
    for name in ("rollouts", "max_new_tokens", "lr", "timeout"):
        if (value := getattr(args, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    return args


def path(text: str) -> Path:
    """Parse a path and make it absolute, since the engines have another working directory."""
    return Path(text).absolute()


def train(args: argparse.Namespace) -> None:
    """Load the prompts and the model, wait for the ``--go`` file, and run the training loop."""
    if earlier := [*args.delta_dir.glob("weight_v*"), *args.export_dir.glob("v[0-9]*")]:
        raise InputError(f"{earlier[0]} is left from an earlier run; use an empty directory")
    prompts = read_prompts(args.prompts).rows
    base = prepare_model(args.model)
    args.events.parent.mkdir(parents=True, exist_ok=True)
    policy, broadcaster = _policy(args, base), None
    if args.sync == "distributed":
        from splitrig.flows._training.grpo.broadcast import Broadcaster

        broadcaster = Broadcaster(args.address, args.backend, args.device, args.timeout)
    folders = args.delta_dir, args.local_checkpoint_dir
    fleet = RemoteFleet(args.router, args.engine, *folders, args.timeout, args.sync, broadcaster)
    trainer = Loop(
        policy,
        base,
        fleet,
        args.export_dir,
        args.events,
        args.max_new_tokens,
        args.learn,
    )
    batches = trainer.plan(prompts, args.rollouts, args.seed)
    while args.go and not args.go.exists():  # its owner creates the file, or ends the process
        time.sleep(0.05)
    trainer.run(batches)


def _policy(args: argparse.Namespace, base: Path) -> Policy:
    """Load the model to train: with Transformers, or the simulator's stand-in."""
    if args.policy == "sim":
        return SimPolicy(base, args.seed)
    try:
        import transformers

        from splitrig.flows._training.grpo.torch_policy import TorchPolicy
    except ImportError as error:
        raise UnfitError(f"{error}; training needs `splitrig[engine]` installed") from error
    transformers.logging.disable_progress_bar()
    return TorchPolicy(base, args.device, args.lr, args.offload)


def main(argv: list[str] | None = None) -> int:
    """Train, and return the exit status: 0 done, 1 failed, 2 wrong input, 3 unfit host."""
    args = parse(argv)
    try:
        train(args)
    except (InputError, UnfitError, *_FAILURES) as error:
        print(f"trainer: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 3 if isinstance(error, UnfitError) else 1
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, without a traceback
    sys.exit(main())
