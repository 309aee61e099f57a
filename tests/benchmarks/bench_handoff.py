"""A hand-off round against its floor, on a real GPU. Exits 1 if it costs more than twice that.

The floor is a bare flag round trip (a parked stream, freed by a store, writing a word back) plus a
bare loopback round trip of the same frame to the same echo server. The polled floor, shown beside
it, waits for that reply by polling, as the hand-off does. All are timed in alternating blocks; each
line gives the median of the blocks' medians, and the lowest and highest of them.
"""

import argparse
import os
import select
import socket
import statistics
import sys
import time
from unittest import mock

from splitrig.envhelpers import Guardian, UnfitError
from splitrig.probes._cuda.driver import CudaError, Driver
from splitrig.probes._cuda.region import Region
from splitrig.probes._handoff.channel import wait_until
from splitrig.probes._refusals.worker import Client

TARGET = 2.0
ECHO = """
import socket, sys, threading
def echo(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while data := connection.recv(65536):
        connection.sendall(data)
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print(flush=True)
while True:
    threading.Thread(target=echo, args=server.accept()[:1]).start()
"""
now = time.perf_counter


def flag_trip(driver, stream, region):
    device, words = region.register(), region.words

    def trip():
        value = words[0] + 1
        driver.call("cuStreamWaitValue32", stream, device, value, 0)
        driver.call("cuStreamWriteValue32", stream, device + 128, value, 0)
        parked = now() + 50e-6  # the floor leaves out the time that it takes to get there
        while now() < parked:
            pass
        start = now()
        words[0] = value
        while words[32] != value:
            pass
        return {"flag round trip": now() - start}

    return trip


def loopback_trip(connection, size, polled):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    frame, arrivals = bytearray(4 + size), select.poll()
    arrivals.register(connection, select.POLLIN)
    name = "polled loopback round trip" if polled else "loopback round trip"

    def trip():
        start = now()
        connection.sendall(frame)
        while polled and not arrivals.poll(0):
            pass
        connection.recv_into(frame, 0, socket.MSG_WAITALL)
        return {name: now() - start}

    return trip


def handoff_trip(name, handoff, client):
    def trip():
        start = now()
        handoff.submit(client.requests, client.replies)
        submitted = now()
        handoff.wait()
        return {f"{name} round": now() - start, f"{name} submit blocks": submitted - start}

    return trip


def measure(trips, blocks, rounds):
    """Microseconds: for each name, the median of each block after a first one to warm up."""
    medians = {}
    for _ in range(blocks + 1):
        for trip in trips:
            samples = [trip() for _ in range(rounds)]
            for name in samples[0]:
                median = statistics.median(sample[name] for sample in samples)
                medians.setdefault(name, []).append(median * 1e6)
    return {name: values[1:] for name, values in medians.items()}


def run(lease, options):
    driver = Driver()
    print(driver.open_device(), f"- {options.bytes} bytes each way")
    (port,), log = lease.ports, lease.scratch() / "echo.log"
    lease.spawn("echo", [sys.executable, "-c", ECHO, str(port)], log=log)
    wait_until(lambda: log.stat().st_size > 0, 30)
    client, region = Client(driver, options.bytes, 1), Region(driver, 4096)
    with mock.patch.object(Driver, "register", side_effect=CudaError("refused on purpose", 1)):
        synchronous = client.connect(f"127.0.0.1:{port}")
    with (
        synchronous,
        client.connect(f"127.0.0.1:{port}") as asynchronous,
        socket.create_connection(("127.0.0.1", port)) as connection,
    ):
        trips = [
            flag_trip(driver, client.stream, region),
            loopback_trip(connection, options.bytes, polled=False),
            loopback_trip(connection, options.bytes, polled=True),
            handoff_trip("asynchronous", asynchronous, client),
            handoff_trip("synchronous", synchronous, client),
        ]
        figures = measure(trips, options.blocks, options.rounds)
    region.release()
    if asynchronous.fallback_reason:
        sys.exit(f"the rounds were not asynchronous: {asynchronous.fallback_reason}")
    for mode in ("synchronous", "asynchronous"):
        for kind in ("", "polled "):
            parts = (f"{mode} round", "flag round trip", f"{kind}loopback round trip")
            figures[f"{mode} round / {kind}floor"] = [
                whole / (flag + loopback)
                for whole, flag, loopback in zip(*map(figures.get, parts), strict=True)
            ]
    for name, values in figures.items():
        unit = "x" if "/" in name else "us"
        spread = f"({min(values):.2f} to {max(values):.2f})"
        print(f"{name:34} {statistics.median(values):8.2f} {unit:2} {spread}")
    return statistics.median(figures["asynchronous round / floor"]) <= TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, default=256, help="up to 65536")
    parser.add_argument("--blocks", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=1000)
    options = parser.parse_args()
    if not 0 < options.bytes <= 65536:
        parser.error("--bytes must be from 1 to 65536")
    try:
        with Guardian() as guardian:
            lease = guardian.lease(gpus=1, ports=1, label="bench_handoff")
            os.environ["CUDA_VISIBLE_DEVICES"] = lease.gpus[0].uuid
            met = run(lease, options)
            lease.release(wait_for_memory=False)  # this process keeps its context
    except UnfitError as error:
        print(error, file=sys.stderr)
        return 3
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
