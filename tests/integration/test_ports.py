"""Servers that a kernel starts, reached from the notebook's machine."""

import concurrent.futures
import json
import random
import socket
import subprocess
import sys
import urllib.request

import pytest
from support import free_port, value

import raykernels
from raykernels.errors import InvalidRequest

WEB_SERVER = """
    import subprocess, sys
    open("page.txt", "w").write("from the kernel")
    command = f"{sys.executable} -u -m http.server 0 --bind 127.0.0.1 &"  # so it is no child of the kernel's
    server = subprocess.Popen(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    int(server.stdout.readline().split()[5])
"""
REVERSER = """
    import socketserver, threading
    class Reverse(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(self.rfile.read()[::-1])
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Reverse)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    server.server_address[1]
"""


def page(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/page.txt") as response:
        return response.read()


def exchange(address, data):
    host, port = address.split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection, connection.makefile("rb") as answer:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return answer.read()


@pytest.fixture(scope="module")
def kernel(cluster, tmp_path_factory):
    """The last test ends it."""
    with raykernels.start(num_cpus=0.1, workdir=tmp_path_factory.mktemp("ports")) as kernel:
        yield kernel


def test_streams_arrive_whole_and_only_the_kernels_ports_are_forwarded(kernel):
    port = value(kernel, REVERSER)
    address = kernel.forward(port)
    messages = [random.Random(size).randbytes(size) for size in (0, 1, 70_000, 3_000_000)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda data: exchange(address, data)[::-1], messages)) == messages
    with pytest.raises(InvalidRequest, match="Cannot listen on local port"):
        kernel.forward(port, port)
    with pytest.raises(InvalidRequest, match="from 1 to 65535"):
        kernel.forward("6006")

    kernel.execute("server.shutdown(); server.server_close()").raise_for_error()
    with socket.create_server(("127.0.0.1", port)) as successor:
        assert exchange(address, b"") == b""
        with pytest.raises(InvalidRequest, match=f"listens on port {port}"):
            kernel.forward(port)
        successor.setblocking(False)
        with pytest.raises(BlockingIOError):
            successor.accept()


def test_a_web_server_that_the_kernel_starts_is_reachable_until_the_kernel_ends(kernel):
    port = value(kernel, WEB_SERVER)
    address = kernel.forward(port)
    assert address != f"127.0.0.1:{port}" and kernel.forward(port) == address
    assert page(address) == b"from the kernel"

    local = free_port()
    command = [sys.executable, "-m", "raykernels", "forward", kernel.name, str(port), f"--local-port={local}", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as forwarding:
        try:
            printed = ""
            while not printed.rstrip().endswith("}"):
                line = forwarding.stdout.readline()
                assert line, forwarding.stderr.read()
                printed += line
            assert json.loads(printed)["address"] == f"127.0.0.1:{local}"
            assert page(f"127.0.0.1:{local}") == b"from the kernel"
            kernel.close()
            assert forwarding.wait(60) == 1
        finally:
            forwarding.kill()
    with pytest.raises(ConnectionRefusedError):
        exchange(address, b"")
