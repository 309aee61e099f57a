"""The GPUs of one test class, which shows how many it needs only launch by launch."""

import contextlib
from collections.abc import Callable

from splitrig.envhelpers import Device, UnfitError, visible_devices
from splitrig.pdserver._fleet.fleet import Fleet
from splitrig.pdserver._fleet.rig import Rig

_WAIT_SECONDS = 3600.0


class Cards:
    """It never waits while it holds a card, so two classes cannot wait for each other."""

    def __init__(self, rig: Rig, fleet: Fleet) -> None:
        self._rig, self._fleet, self._site = rig, fleet, fleet._placement
        self._leases = contextlib.ExitStack()
        self.visible = visible_devices() if fleet.spec.device == "cuda" else []
        self.held: list[Device] = []

    def hold(
        self, count: int, vacated: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        """Hold that many, or all there are. No server may use a card within ``vacated``."""
        count = min(count, len(self.visible), 1 if self._fleet.spec.share_gpus else count)
        if count <= len(self.held):
            return
        if self.held:
            with contextlib.suppress(UnfitError):
                self._lease(count - len(self.held), timeout=0)
                return
        with vacated():
            self.release()
            self._lease(count, _WAIT_SECONDS)

    def release(self) -> None:
        self.held, self._fleet._placement = [], self._site
        self._leases.close()

    def _lease(self, count: int, timeout: float) -> None:
        spec = self._fleet.spec
        lease = self._rig.reserve(spec, gpus={"spare": count}, lease_timeout=timeout, share=True)
        placement = self._leases.enter_context(lease)
        self.held += placement.lease.gpus
        # Servers start under it from now on, so that its cards are not freed before they end.
        placement.watch, self._fleet._placement = self._site.watch, placement
