"""The GPUs of one test that runs in this process, and the judgement of what it left on them."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

from splitrig.envhelpers._gpu.devices import Device, device_environment
from splitrig.envhelpers._gpu.inprocess import cuda_devices, drop_caches, torch_device_module
from splitrig.envhelpers._gpu.memory import (
    MemoryMonitor,
    describe_memory,
    format_size,
    wait_for_memory,
)
from splitrig.envhelpers._leases.gpu_queue import busy_share
from splitrig.envhelpers._leases.guardian import Guardian
from splitrig.envhelpers._vendors.base import GIB, MIB

# A context, with the kernels loaded into it, stays for the life of the process.
_CONTEXT_ALLOWANCE = GIB


class LeaseForTest:
    """``dirty`` lasts the session: for each card that a test leaked on, the limit that it broke."""

    def __init__(
        self,
        visible: Sequence[Device],
        count: int,
        dirty: dict[str, int],
        label: str,
        timeout: float,
        on_wait: Callable[[str], object],
    ) -> None:
        self._environ = dict(os.environ)
        self._dirty = dirty
        with contextlib.ExitStack() as undo:
            guardian = undo.enter_context(Guardian(environ=self._narrowed(visible, count)))
            lease = guardian.lease(count, timeout=timeout, label=label, on_wait=on_wait)
            undo.callback(lease.release, wait_for_memory=False)
            self.devices = lease.gpus
            self.environment = {k: v for k, v in lease.environment.items() if k != "SPLITRIG_PORTS"}
            self.monitor = MemoryMonitor(self.devices, environ=self._environ)
            self.simulated = any(device.vendor == "sim" for device in self.devices)
            self._had_context = self._contexts()
            self._had_tensors = self._tensors()
            self.close = undo.pop_all().close

    def _narrowed(self, visible: Sequence[Device], count: int) -> dict[str, str]:
        """An environment in which the guardian can only pick cards that suit this process."""
        leaked = {}
        for device in visible:
            limit, used = self._dirty.get(device.uuid), device.memory_used
            if limit is not None and used is not None and used > limit and device.memory_total:
                leaked[device.uuid] = (used - limit) / device.memory_total
            else:
                self._dirty.pop(device.uuid, None)
        pool = _pool(visible, count, leaked)
        environ: dict[str, str | None] = {**self._environ}
        if pool != list(visible):
            environ |= device_environment(pool)
        if ours := [leaked[device.uuid] for device in pool if device.uuid in leaked]:
            # An earlier test has failed for this memory already: the next must not wait for it.
            share = busy_share(pool[0], self._environ)
            environ["SPLITRIG_GPU_BUSY_SHARE"] = str(min(1, share + max(ours)))
        return {name: value for name, value in environ.items() if value is not None}

    def _contexts(self) -> set[str]:
        active = cuda_devices()
        uses_torch = not active and torch_device_module() is not None  # ROCm and Ascend
        return {d.uuid for d in self.devices if active.get(d.uuid[4:], uses_torch)}

    def _tensors(self) -> dict[str, int]:
        """Bytes in live torch tensors: exact, where the driver's figure includes the context."""
        module = torch_device_module()
        seen = self.devices[: module.device_count()] if module else ()
        return {device.uuid: module.memory_allocated(n) for n, device in enumerate(seen)}

    def peaks_mib(self) -> str:
        """Growth over the start for each device, comma-separated."""
        baseline = self.monitor.baseline
        return ",".join(
            "unknown" if peak is None or start is None else str(round((peak - start) / MIB))
            for peak, start in zip(self.monitor.peak.values(), baseline.values(), strict=True)
        )

    def leaks(self, slack: int, timeout: float, let_go: Callable[[], object]) -> list[str]:
        """One line for each card that keeps more than ``slack`` bytes above the start."""
        before = {uuid: used for uuid, used in self.monitor.baseline.items() if used is not None}
        limits = {uuid: used + slack for uuid, used in before.items()}
        if not wait_for_memory(limits, 0, self._environ) and not self._kept_tensors(slack):
            return []
        let_go()
        drop_caches()
        for uuid in (self._contexts() - self._had_context) & limits.keys():
            limits[uuid] += _CONTEXT_ALLOWANCE
        tensors = self._kept_tensors(slack)
        over = wait_for_memory(limits, 0 if tensors else timeout, self._environ)
        kept = {uuid: used - before[uuid] for uuid, used in over.items()} | tensors
        for uuid in over:
            self._dirty.setdefault(uuid, limits[uuid])
        return [
            f"{format_size(kept[uuid])}{' of torch tensors' if uuid in tensors else ''} "
            f"did not come back on {line}"
            for uuid, line in describe_memory(kept, self._environ).items()
        ]

    def _kept_tensors(self, slack: int) -> dict[str, int]:
        grown = {u: size - self._had_tensors.get(u, 0) for u, size in self._tensors().items()}
        return {uuid: size for uuid, size in grown.items() if size > slack}


def _pool(visible: Sequence[Device], count: int, leaked: Mapping[str, float]) -> list[Device]:
    by_bare_uuid = {device.uuid[4:]: device for device in visible}
    if fixed := [by_bare_uuid[uuid] for uuid in cuda_devices() if uuid in by_bare_uuid]:
        # cuda:0 in this process is fixed for good, so only a lease of that card protects it.
        return list(dict.fromkeys([*fixed, *visible]))[:count]
    clean = [device for device in visible if device.uuid not in leaked]
    return clean if len(clean) >= count else list(visible)
