"""The one table of what differs between SGLang releases."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Release:
    """What splitrig needs to know of one SGLang release."""

    version: str
    cpu: bool  # our CPU platform can serve prefill/decode on it
    elastic_ep: bool  # it has /scale_elastic_ep and joiners
    attn_dp_flag: bool  # it spells attention DP as --attn-dp-size
    forks: tuple[str, ...] = ()  # where fast launch has given the same tokens as stock launch
    cpu_kernels: bool = True  # the stand-ins for its GPU kernels fit it
    takes_faults: bool = True  # it is meant to serve on after a failed write or a lost message
    highest_port: int = 65535
    nccl_on_cpu: bool = False  # its ranks start NCCL on a CPU too if the library loads, and die
    also_needs: tuple[str, ...] = ()  # packages, to run among those that the default one installs

    def attention_dp_args(self, size: int) -> list[str]:
        """Return this release's arguments for attention DP over ``size`` ranks."""
        if self.attn_dp_flag:
            return ["--attn-dp-size", str(size)]
        return ["--dp-size", str(size), "--enable-dp-attention"]


RELEASES = (
    # slime's pin. It derives a gRPC port, 10000 above --port, even when gRPC is off.
    Release("0.5.15.post1", cpu=False, elastic_ep=False, attn_dp_flag=False, highest_port=55535),
    Release(
        "0.5.22",
        cpu=True,
        elastic_ep=True,
        attn_dp_flag=False,
        forks=("cpu",),
        cpu_kernels=False,
        takes_faults=False,
        nccl_on_cpu=True,
    ),
    Release("0.5.23", cpu=True, elastic_ep=True, attn_dp_flag=False, forks=("cpu", "cuda")),
    Release(
        "1.0.1",
        cpu=True,
        elastic_ep=True,
        attn_dp_flag=True,
        forks=("cpu",),
        also_needs=("blake3", "meteorjson"),
    ),
)
DEFAULT_RELEASE = RELEASES[2]
FIRST_ON_CPU = "0.5.22"  # no earlier one has PlatformCapabilities, which our CPU platform needs


def _number(version: str) -> int | None:
    """Return a version as one number that can be compared, or None if it says nothing."""
    match = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", version)
    if match is None:
        return None
    major, minor, patch = (int(part or 0) for part in match.groups())
    return (major * 1000 + minor) * 1000 + patch or None  # an untagged checkout says 0.0.0


def serves_on_cpu(version: str) -> bool:
    """Tell whether an SGLang version may serve on a CPU.

    A checkout may be far ahead of its last tag, so it is judged by the nearest known release.
    """
    if re.fullmatch(r"v?[\d.]+(post\d+|rc\d+)?(\+(cu|cpu|rocm)[\d.]*)?", version) and (
        number := _number(version)
    ):
        return number >= (_number(FIRST_ON_CPU) or 0)
    return nearest_release(version).cpu


def nearest_release(version: str) -> Release:
    """Return the known release that is nearest to a version.

    Of two equally near, take the newer.
    """
    wanted = _number(version)
    if wanted is None:
        return DEFAULT_RELEASE
    return min(reversed(RELEASES), key=lambda known: abs((_number(known.version) or 0) - wanted))
