"""A streamed reply, from a server that goes on only when its first line has been read."""

import socket
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from splitrig.pdserver import Client, RequestError


def test_a_line_is_given_before_the_next_is_sent_and_a_break_is_an_error():
    read = Event()

    def serve():
        with listener.accept()[0] as connection:
            connection.recv(1 << 16)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nfirst\n")
            assert read.wait(60)
            connection.sendall(b"second\n")
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(1 << 16):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        served = pool.submit(serve)
        lines = Client(f"http://127.0.0.1:{listener.getsockname()[1]}").lines("/generate", {})
        assert next(lines) == "first"
        read.set()
        assert next(lines) == "second"
        with pytest.raises(RequestError, match="/generate failed"):
            next(lines)
        served.result()
