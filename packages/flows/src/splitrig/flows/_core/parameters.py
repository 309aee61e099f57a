"""The options of a run. Each field is a flag of ``splitrig run`` or ``splitrig up``."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from typer import Option

Command = TypeVar("Command", bound=Callable[..., None])

COMMON = frozenset({"profile", "runs_dir", "lease_timeout"})
ENGINE = frozenset({"engine", "model", "engine_python", "sglang_src", "launch", "require_rdma"})
FLEET = ENGINE | {"prefill_arg", "decode_arg", "transfer", "ray_address", "spread"}


@dataclasses.dataclass(frozen=True)
class Options:
    profile: Annotated[
        Literal["cpu", "gpu", "slime"] | None,
        Option(help="Default: the largest that this host is equipped for."),
    ] = None
    engine: Annotated[
        Literal["sglang", "sim"], Option(help="sim is a simulator, and proves nothing of SGLang.")
    ] = "sglang"
    model: Annotated[
        str | None, Option(help="A Hub name or a directory. Default: the profile's.")
    ] = None
    prompts: Annotated[
        Path | None, Option(help="JSONL, JSON, CSV or Parquet. Default: generated problems.")
    ] = None
    runs_dir: Annotated[Path, Option(help="Gets a directory for each run.")] = Path("runs")
    prefill: Annotated[int, Option(help="How many prefill engines.")] = 1
    decode: Annotated[int, Option(help="How many decode engines.")] = 1
    prefill_arg: Annotated[
        list[str] | None, Option(help="Passed to each prefill engine; repeatable.")
    ] = None
    decode_arg: Annotated[
        list[str] | None, Option(help="Passed to each decode engine; repeatable.")
    ] = None
    transfer: Annotated[
        Literal["auto", "mooncake", "nixl"],
        Option(help="What moves the KV cache. auto: Mooncake where it loads, else NIXL."),
    ] = "auto"
    require_rdma: Annotated[
        bool, Option("--require-rdma", help="Refuse TCP, and fail if no RDMA counter moves.")
    ] = False
    engine_python: Annotated[
        Path | None, Option(help="The interpreter that has your SGLang. Default: ours.")
    ] = None
    sglang_src: Annotated[
        Path | None, Option(help="An SGLang checkout, used in place of the installed one.")
    ] = None
    launch: Annotated[
        Literal["auto", "fast", "stock"],
        Option(help="fast forks engines from one import of SGLang. auto: where that is proven."),
    ] = "auto"
    lease_timeout: Annotated[
        float, Option(min=0, help="Seconds to wait for GPUs that others hold.")
    ] = 3600.0
    launcher: Annotated[
        Literal["direct", "ray"] | None,
        Option(help="How the trainer starts. Default: ray for slime, else direct."),
    ] = None
    slime_dir: Annotated[Path | None, Option(help="slime's checkout. Default: its image's.")] = None
    slime_python: Annotated[
        Path | None, Option(help="The interpreter that has slime. Default: its image's.")
    ] = None
    megatron_dir: Annotated[
        Path | None, Option(help="Megatron-LM's checkout. Default: that of slime's image.")
    ] = None
    train_arg: Annotated[
        list[str] | None, Option(help="Adds or overrides a trainer argument; repeatable.")
    ] = None
    ray_address: Annotated[
        str | None, Option(help="Run the engines on this Ray cluster, as HOST:PORT.")
    ] = None
    spread: Annotated[
        bool, Option("--spread", help="Put prefill and decode on different nodes of the cluster.")
    ] = False
    shape: Annotated[
        Literal["4-6", "4-5-6", "4-8"] | None,
        Option(help="elastic_ep: the sizes to grow through. Default: all that fit."),
    ] = None
    gsm8k: Annotated[Path | None, Option(help="elastic_ep: GSM8K's test file.")] = None
    questions: Annotated[
        int | None, Option(min=1, help="elastic_ep: how many to ask. Default: 256.")
    ] = None
    scale_timeout: Annotated[
        float | None, Option(min=0, help="elastic_ep: seconds that one scale-up may take.")
    ] = None

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {f.name: value for f, value in values if value not in (f.default, [], ())}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def passed_on(values: Sequence[str] | None) -> list[str]:
    """The arguments of a repeatable flag.

    ``"--page-size 16"`` is split at its spaces; JSON, or what follows a flag's ``=``, is not.
    """
    args = []
    for value in values or ():
        for part in re.split(r"\s+(?=--\w)", value) if value.startswith("--") else [value]:
            name, *rest = part.split(maxsplit=1) or [part]
            if not name.startswith("--") or "=" in name:
                args.append(part)
            else:
                args += [name, *rest] if rest and rest[0][0] in "{[" else part.split()
    return args


def with_options(names: Collection[str]) -> Callable[[Command], Command]:
    """Give a command these fields of ``Options`` as flags, in place of its ``**options``."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(
                f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default, annotation=f.type
            )
            for f in dataclasses.fields(Options)
            if f.name in names
        ]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
        return command

    return decorate


ALL = frozenset(field.name for field in dataclasses.fields(Options))
