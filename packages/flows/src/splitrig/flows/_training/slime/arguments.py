"""Builds the arguments of slime's ``train.py``."""

import contextlib
import math
import shlex
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from splitrig.envhelpers import InputError
from splitrig.flows._assets.models import read_config
from splitrig.flows._training.base import Trainer, TrainFlags, as_argv, train_flags
from splitrig.flows._training.learning import splitrig_task as task
from splitrig.flows._training.reports import Adam, Sample, spreads
from splitrig.flows._training.schedule import Schedule, Sync
from splitrig.flows._training.slime.shapes import shape_flags
from splitrig.pdserver import FleetSpec

# A flag's value is "" when it takes none.
_ROLLOUT = {
    "--input-key": "messages",
    "--label-key": "label",
    "--apply-chat-template": "",
    "--rollout-shuffle": "",
    "--rm-type": "math",
    "--rollout-batch-size": "4",
    "--n-samples-per-prompt": "4",
    "--rollout-max-response-len": "1024",
    "--rollout-temperature": "0.8",
    "--global-batch-size": "16",
}
_OPTIMIZER = {
    "--optimizer": "adam",
    "--lr": "1e-6",
    "--lr-decay-style": "constant",
    "--weight-decay": "0.1",
    "--adam-beta1": "0.9",
    "--adam-beta2": "0.98",
}
_GRPO = {
    "--advantage-estimator": "grpo",
    "--use-kl-loss": "",
    "--kl-loss-coef": "0.00",
    "--kl-loss-type": "low_var_kl",
    "--entropy-coef": "0.01",  # gives a gradient, and so a delta, when every reward ties
    "--eps-clip": "0.2",
    "--eps-clip-high": "0.28",
}
_PERFORMANCE = {
    "--tensor-model-parallel-size": "2",
    "--sequence-parallel": "",
    "--pipeline-model-parallel-size": "1",
    "--context-parallel-size": "1",
    "--expert-model-parallel-size": "1",
    "--expert-tensor-parallel-size": "1",
    "--use-dynamic-batch-size": "",
    "--max-tokens-per-gpu": "9216",
    "--recompute-granularity": "full",
    "--recompute-method": "uniform",
    "--recompute-num-layers": "1",
}
_MODE, _TRANSPORT = "--update-weight-mode", "--update-weight-transport"
_KEEP = {"--update-weight-disk-keep-files": ""}  # or slime deletes a whole version once loaded
_SYNCS: dict[Sync, dict[str, str]] = {
    "delta": {_MODE: "delta", _TRANSPORT: "disk", "--update-weight-delta-encoding": "xor", **_KEEP},
    "disk": {_MODE: "full", _TRANSPORT: "disk", **_KEEP},
    "distributed": {_MODE: "full", _TRANSPORT: "nccl"},  # slime takes gloo where it has no GPU
}
_MISC = {
    "--ci-test": "",
    "--attention-dropout": "0.0",
    "--hidden-dropout": "0.0",
    "--accumulate-allreduce-grads-in-fp32": "",
    "--attention-softmax-in-fp32": "",
    "--attention-backend": "flash",
    "--actor-num-nodes": "1",
    "--router-prometheus-host": "127.0.0.1",  # or its metrics are served on every interface
}
_LEARN = {
    "--lr": str(task.LEARNING_RATE),
    "--rollout-max-response-len": str(task.REPLY_TOKENS),
    "--custom-rm-path": "splitrig_task.reward_for_slime",
}

OF_LEARN = set(_LEARN)
PARTIAL, REPLAY = "--partial-rollout", "--use-rollout-routing-replay"
_BIAS_RATE = 1e-3  # Megatron's default
_WARM_UP = {"--lr-warmup-iters", "--lr-warmup-fraction", "--lr-warmup-samples"}
_INTERVAL = "--update-weights-interval"
_REMOVABLE = ("--ci-test", "--sequence-parallel")  # by a --no-... flag, which slime itself lacks
_SPLITS = (
    "--tensor-model-parallel-size",
    "--pipeline-model-parallel-size",
    "--context-parallel-size",
)

# Flags that --train-arg may not change, each with the way out.
_OWNED = {
    "--hf-checkpoint": "name the model with --model",
    "--num-rollout": "give --steps",
    "--rollout-external-engine-addrs": "the run starts the engines",
    "--sglang-router-ip": "slime starts its own router; SLIME_HOST_IP says where",
    "--sglang-router-port": "ports are leased",
    "--update-weight-disk-dir": "slime empties it, so it lies in the run's directory",
    "--update-weight-local-checkpoint-dir": "the run sets it, for deltas, and it starts empty",
    "--actor-num-nodes": "the job runs on this host",
    "--actor-num-gpus-per-node": "the profile sets the ranks",
    "--wandb-key": "set WANDB_API_KEY, which reaches no log",
    # slime reads these only for engines that it starts itself.
    "--sglang-config": "give splitrig --prefill, --decode, --prefill-arg and --decode-arg",
    "--prefill-num-servers": "give splitrig --prefill",
    "--rollout-num-gpus": "give splitrig --prefill and --decode",
    "--rollout-num-gpus-per-engine": (
        "give splitrig --prefill-arg='--tp-size N' and --decode-arg='--tp-size N'"
    ),
    # slime overwrites these as it starts its router.
    "--router-prometheus-port": "slime picks that port",
    "--router-request-timeout-secs": "slime takes it as --sglang-router-request-timeout-secs",
    **dict.fromkeys(
        (
            *("--router-cb-failure-threshold", "--router-cb-success-threshold"),
            *("--router-cb-timeout-duration-secs", "--router-cb-window-duration-secs"),
            *("--router-health-failure-threshold", "--router-health-success-threshold"),
            "--router-health-check-interval-secs",
        ),
        "slime turns its router's circuit breaker and health checks off",
    ),
}

# slime passes each flag with this prefix on to its engines, except those in _OF_SLIME.
_OF_ENGINES = "--sglang-"
_OF_SLIME = ("--sglang-router-", "--sglang-server-concurrency")
# The flag that slime withholds from each role.
_NOT_FOR = {"prefill": "--load-balance-method", "decode": "--enable-hierarchical-cache"}


def _given(trainer: Trainer) -> TrainFlags:
    """Return the flags that the profile, ``--learn`` and ``--train-arg`` give to slime."""
    given = train_flags(trainer.job.profile.train_args) | _flags(_LEARN if trainer.learn else {})
    return given | train_flags(trainer.train_arg)


def overrides(trainer: Trainer) -> TrainFlags:
    """Return the given flags that slime gets as they are: all but those that ``refused`` names."""
    taken = {_MODE, _TRANSPORT, *_objections(trainer)}
    return {flag: values for flag, values in _given(trainer).items() if flag not in taken}


def refused(trainer: Trainer, *, asynchronous: bool) -> list[str]:
    """Return a sentence on each given flag that the run must set itself, or that does nothing."""
    why, given, own = _objections(trainer), _given(trainer), train_flags(trainer.train_arg)
    if _whole(given, _INTERVAL, 1) != 1 and not asynchronous:
        why[_INTERVAL] = "only slime's asynchronous loop reads it; give --loop async"
    chosen = _SYNCS[sync_of(trainer)]
    for flag in (flag for flag in (_MODE, _TRANSPORT) if flag in (own if trainer.sync else given)):
        if list(given[flag]) != [chosen[flag]]:
            ways = (
                f"{way[_MODE]} and {way[_TRANSPORT]} for {name}" for name, way in _SYNCS.items()
            )
            why[flag] = (
                f"it does not fit --sync {sync_of(trainer)}. The pairs are {', '.join(ways)}"
            )
    return [
        f"remove {flag} from {'--train-arg' if flag in own else 'the profile'}: {reason}"
        for flag, reason in why.items()
    ]


def _objections(trainer: Trainer) -> dict[str, str]:
    """Return each given flag that the run must set itself, with the way out."""
    owned = _OWNED | ({"--prompt-data": "--learn brings its own"} if trainer.learn else {})
    if trainer.prompts:
        owned["--prompt-data"] = "slime would read that file, and not the one of --prompts"
    for flag, words in _of_engines(given := _given(trainer)).items():
        try:
            FleetSpec(model="", prefill_args=words)
        except InputError as error:  # less the advice, which names the engines' flag
            owned.setdefault(flag, str(error).rpartition(": ")[2])
    return {flag: owned[flag] for flag in given if flag in owned}


def sync_of(trainer: Trainer) -> Sync:
    """Return the way to sync that ``--sync`` names, or else slime's own two flags."""
    given = _given(trainer)
    mode, transport = (list(given.get(flag, ())) for flag in (_MODE, _TRANSPORT))
    if trainer.sync or mode == ["delta"] or not (mode or transport):
        return trainer.sync or "delta"
    return "disk" if transport == ["disk"] else "distributed"


def schedule_of(trainer: Trainer, *, asynchronous: bool) -> Schedule:
    """Return the order of rollouts and updates that slime will follow with these flags."""
    given = _given(trainer)
    interval = _whole(given, _INTERVAL, 1) if asynchronous and "--release-train" not in given else 1
    carries_over = bool(given.keys() & {PARTIAL, "--rollout-function-path"})
    return Schedule(sync_of(trainer), trainer.rollouts, interval, asynchronous, carries_over)


def _whole(flags: TrainFlags, flag: str, default: int) -> int:
    """Return a flag's value if it is a positive whole number. slime refuses any other, later."""
    with contextlib.suppress(LookupError, ValueError):
        return max(1, int(str(flags[flag][0])))
    return default


def _of_engines(flags: TrainFlags) -> dict[str, list[str]]:
    """Return those of slime's flags that it passes on to engines, with the words for an engine."""
    return {
        flag: as_argv({f"--{flag.removeprefix(_OF_ENGINES)}": values})
        for flag, values in flags.items()
        if flag.startswith(_OF_ENGINES) and not flag.startswith(_OF_SLIME)
    }


def engine_args(trainer: Trainer) -> dict[str, list[str]]:
    """Return the fields of a fleet that pass slime's ``--sglang-*`` flags on to the engines.

    slime would pass them itself, but starts no engine here. It still gets the flags, as its
    rollouts read some of them.
    """
    given = overrides(trainer)
    uses = [*_of_engines(given).values(), *[["--enable-return-routed-experts"]] * (REPLAY in given)]
    return {
        f"{role}_args": [word for words in uses if words[0] != unwanted for word in words]
        for role, unwanted in _NOT_FOR.items()
    }


def model_flags(trainer: Trainer, model: Path) -> TrainFlags:
    """Return Megatron's flags for the model's shape, with the user's changes to them."""
    flags = shape_flags(read_config(model), on_gpus=bool(trainer.job.profile.train_gpus))
    if base := trainer.job.environ.get("MODEL_ARGS_ROTARY_BASE"):
        flags["--rotary-base"] = [base]
    return flags | {flag: values for flag, values in overrides(trainer).items() if flag in flags}


def training_flags(trainer: Trainer, model: Path, of_this_run: TrainFlags) -> TrainFlags:
    """Return all flags of ``train.py``: the model's, the fixed ones, this run's and the user's."""
    schedule, shape = trainer.schedule, model_flags(trainer, model)
    fixed = _flags(_ROLLOUT | _OPTIMIZER | _GRPO | _PERFORMANCE | _SYNCS[schedule.sync] | _MISC)
    given, latest = overrides(trainer), train_flags(trainer.train_arg)
    for flag in _REMOVABLE:
        if given.pop(flag.replace("--", "--no-"), None) is not None:
            del fixed[flag]
            if flag not in latest:  # the profile's
                given.pop(flag, None)
    if trainer.learn and schedule.lags:  # it would hold older weights' logprobs to the trainer's
        fixed.pop("--ci-test", None)
    if "--attention-output-gate" in shape and _whole(shape, "--num-query-groups", 1) == 1:
        fixed["--tensor-model-parallel-size"] = [1]  # Megatron cannot split one KV head's gate
    if experts := _whole(shape, "--num-experts", 0):
        ranks = _whole(of_this_run, "--actor-num-gpus-per-node", 1)
        ranks //= _whole(given, "--pipeline-model-parallel-size", 1)
        fixed["--expert-model-parallel-size"] = [math.gcd(experts, ranks)]
    elif REPLAY in given and "--num-experts" not in given and read_config(model):
        raise InputError(f"remove {REPLAY}, or give a --model that has experts")
    if PARTIAL in given:  # or no sample would ever be cut off
        fixed["--over-sampling-batch-size"] = [2 * _whole(fixed | given, "--rollout-batch-size", 1)]
    return shape | fixed | of_this_run | given


def require_ranks(trainer: Trainer, ranks: int) -> None:
    """Raise ``InputError`` unless the ranks suit slime's tensor, pipeline and context sizes."""
    flags = _flags(_PERFORMANCE) | overrides(trainer)
    sizes = ("".join(map(str, flags[flag])) for flag in _SPLITS)
    if ranks % (copy := math.prod(int(size) or 1 for size in sizes if size.isdecimal())):
        raise InputError(
            f"slime splits the model over {copy} ranks, and the profile has {ranks}; change its "
            f"train_ranks or train_gpus, or give --train-arg="
            + shlex.quote(" ".join(f"{flag} 1" for flag in _SPLITS) + " --no-sequence-parallel")
        )


def number(flags: TrainFlags, flag: str) -> float:
    """Return a flag's value as a number. slime's own parser has accepted it by now."""
    return float(str(flags[flag][0]))


def still_steps(flags: TrainFlags, rollouts: Sequence[list[Sample]]) -> int:
    """Return how many of the first steps need not change a weight.

    A warm-up begins at a rate of 0. Without an entropy bonus there is no gradient until some
    rewards differ, and from then on Adam's momentum moves the weights.
    """
    warms_up = any(number(flags, flag) for flag in flags.keys() & _WARM_UP)
    tied = list(takewhile(lambda rollout: not any(spreads(rollout)), rollouts))
    return max(int(warms_up), 0 if number(flags, "--entropy-coef") else len(tied))


def optimizer(flags: TrainFlags) -> Adam | None:
    """Return the Adam settings in slime's flags, or None if it uses another optimizer."""
    if list(flags["--optimizer"]) != ["adam"]:
        return None
    rates = (number(flags, flag) for flag in ("--lr", "--decoupled-lr") if flag in flags)
    bias = "--moe-router-bias-update-rate"
    samples = number(flags, "--rollout-batch-size") * number(flags, "--n-samples-per-prompt")
    return Adam(
        max(rates),
        (number(flags, "--adam-beta1"), number(flags, "--adam-beta2")),
        number(flags, "--weight-decay"),
        math.ceil(samples / number(flags, "--global-batch-size")),
        number({bias: [_BIAS_RATE]} | flags, bias) * ("--moe-router-enable-expert-bias" in flags),
    )


def _flags(table: Mapping[str, str]) -> TrainFlags:
    """Convert a table of flags with their values as text into flags with lists of values."""
    return {flag: value.split() for flag, value in table.items()}
