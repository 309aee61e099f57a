"""Puts relay.py before the refusal probe: `splitrig probe refusal --handoff probed.py:Probed`."""

from typing import ClassVar

from relay import Relay

from splitrig.probes import Fault


def refuse(real, relay):
    raise RuntimeError("injected")


def run_then_refuse(real, relay):
    real(relay)
    raise RuntimeError("injected")


def register_twice(real, relay):
    real(relay)
    try:
        real(relay)
    finally:
        relay.unregister()


class Probed(Relay):
    watchdog = "relay"
    faults: ClassVar = {
        "register_refused": Fault(Relay, "register", refuse, "injected"),
        "selftest_refused": Fault(Relay, "self_test", run_then_refuse, "injected"),
        "proxy_start": Fault(Relay, "start_thread", refuse, "injected"),
        "driver_refused": Fault(Relay, "register", register_twice, "712"),
    }

    def __init__(self, worker, stream, *, request_bytes, reply_bytes):
        host, port = worker.split(":")
        super().__init__(host, int(port), stream, request_bytes)

    @property
    def fallback_reason(self):
        return self.why_synchronous


class Forgetful(Probed):
    """Fails the probe, although /proc shows nothing left."""

    def unregister(self):
        pass
