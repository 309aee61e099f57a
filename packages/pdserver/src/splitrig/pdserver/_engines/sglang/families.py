"""What engines need on each device: for their model, told by its config, and for their flags."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from splitrig.envhelpers import UnfitError
from splitrig.oracle._siblings import tiny_config
from splitrig.pdserver._engines.sglang.cpu import kernels
from splitrig.pdserver._plan.releases import DEFAULT_RELEASE, Release
from splitrig.pdserver._plan.spec import DP_ATTENTION, ROLES, FleetSpec, role_env

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    """Models that need the same flags and kernels. The first family that ``has`` a model counts."""

    name: str
    has: Callable[[Config], object]
    attention: str = "torch_native"  # the attention backend on a CPU
    kernels: Sequence[str] = ()  # the modules of `cpu/kernels` that it needs there
    cpu_args: Sequence[str] = ()
    runs_on_cpu: bool = True
    pool_args: Sequence[str] = ()  # where engines share memory: on a CPU, or on one card


@dataclass(frozen=True)
class Feature:
    """What a CPU's engines need, whatever their model, if either role has one of these flags."""

    flags: Sequence[str]  # or variables. Each may be followed by the one value that counts
    kernels: Sequence[str] = ()
    cpu_args: Sequence[str] = ()
    releases: Sequence[str] = ()  # the only ones that its stand-ins fit, if not all
    triton: bool = False  # plain attention must then be Triton's, as torch's own lacks it

    def is_in(self, spec: FleetSpec) -> bool:
        """Tell whether a fleet has this feature."""
        for role, (flag, _, wanted) in product(ROLES, (f.partition(" ") for f in self.flags)):
            value = role_env(spec, role).get(flag) or spec.engine_flag(role, flag)
            if value is not None and wanted in ("", value):
                return True
        return False


FEATURES = (
    Feature(DP_ATTENTION, ["collectives", "device"]),
    Feature(["--speculative-algorithm"], ["speculation", "device"], triton=True),
    Feature(["--kv-cache-dtype fp8_e4m3", "--kv-cache-dtype fp8_e5m2"], triton=True),
    Feature(["--enable-lora", "--lora-paths"], ["device"], ["--lora-backend", "torch_native"]),
    Feature(["SGLANG_DISAGG_STAGING_BUFFER"], ["staging", "device"], releases=["0.5.23", "1.0.1"]),
    Feature(["--disaggregation-enable-kv-checksum"], ["checksums"], releases=["0.5.22", "0.5.23"]),
    Feature(["--attention-backend fa3"], ["flash_attention"]),
    Feature(["--enable-return-routed-experts"], ["host_pool", "device"]),
    Feature(
        [
            "--enable-hierarchical-cache",
            "--disaggregation-decode-retraction-backup host_pool",
            "--disaggregation-decode-enable-offload-kvcache",
        ],
        ["host_pool", "device"],
        ["--hicache-io-backend", "direct"],
    ),
)
_OTHER_STATES = ("mamba", "ssm_", "linear_attn_config", "hybrid_override_pattern", "conv_L_cache")
FAMILIES = (
    Family("sparse attention", lambda config: config.get("index_topk"), runs_on_cpu=False),
    Family(
        "gated delta networks",
        lambda config: config.get("linear_key_head_dim"),
        "triton",
        ["triton_attention", "linear_attention", "device"],
        pool_args=["--max-mamba-cache-size", "160"],  # or the states take half of what is free
    ),
    Family(
        "state-space or linear layers other than Qwen's",
        lambda config: any(key.startswith(_OTHER_STATES) for key in config),
        runs_on_cpu=False,
    ),
    Family(
        "multi-head latent attention",
        lambda config: config.get("kv_lora_rank"),
        "triton",
        ["triton_attention"],
    ),
    # As on a Hopper GPU. SGLang's Triton backend makes a sliding window one token too short.
    Family(
        "GPT-OSS's attention",
        lambda config: config.get("model_type") == "gpt_oss",
        "fa3",
        ["flash_attention", "triton_attention", "gpt_oss"],
        ["--moe-runner-backend", "triton"],
    ),
    Family("plain attention", lambda config: True),
)


def needs_of(
    spec: FleetSpec, release: Release = DEFAULT_RELEASE
) -> tuple[list[str], dict[str, str]]:
    """Return the flags and variables that a fleet's engines need for its model.

    Raises ``UnfitError`` if the fleet is on a CPU, and there are no kernels for the model there.
    """
    config = read_config(str(spec.model))
    config = {**config, **(config.get("text_config") or {})}
    family = next(family for family in FAMILIES if family.has(config))
    if spec.device != "cpu":
        return [*family.pool_args] if spec.share_gpus else [], {}
    if not family.runs_on_cpu:
        raise UnfitError(
            f"{spec.model} has {family.name}, for which splitrig has no kernels on a CPU; "
            "serve it on a GPU"
        )
    features = [feature for feature in FEATURES if feature.is_in(spec)]
    if family.attention == "torch_native" and any(feature.triton for feature in features):
        family = Family("speculation or fp8 KV", family.has, "triton", ["triton_attention"])
    if family.kernels and not release.cpu_kernels:
        raise UnfitError(
            f"on a CPU, a model with {family.name} needs SGLang {DEFAULT_RELEASE.version} or later"
        )
    for feature in (f for f in features if f.releases and release.version not in f.releases):
        needed_release = " or ".join(feature.releases)
        raise UnfitError(f"on a CPU, {feature.flags[0]} needs SGLang {needed_release}")
    args = ["--attention-backend", family.attention, *family.cpu_args, *family.pool_args]
    args += [arg for feature in features for arg in feature.cpu_args]
    needed = [*family.kernels, *(name for feature in features for name in feature.kernels)]
    return args, {kernels.VARIABLE: ",".join(dict.fromkeys(needed))} if needed else {}


def read_config(model: str) -> Config:
    """Return a model's ``config.json``, which is empty if the model is not on this host."""
    with contextlib.suppress(OSError, ValueError):
        folder = model_folder(model)
        return tiny_config(folder) or dict(json.loads((folder / "config.json").read_bytes()))
    return {}


def model_folder(model: str) -> Path:
    """Return the folder of a path or of a cached Hub name, or raise ``FileNotFoundError``."""
    if Path(model).is_absolute():
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(config := try_to_load_from_cache(model, "config.json"), str):
        raise FileNotFoundError(model)
    return Path(config).parent
