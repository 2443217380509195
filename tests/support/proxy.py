"""A bad network between clients and the relay."""

import contextlib
import socket
import threading


class Network:
    """A TCP proxy in front of the relay, which can be cut, or made to swallow what it is given."""

    def __init__(self, relay):
        host, _, port = relay.rpartition(":")
        self._target, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.up, self.seen, self._ends, self._silenced = True, bytearray(), set(), set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._carry, args=[near], daemon=True).start()

    def _carry(self, near):
        target = self._target if self.up else ("127.0.0.1", 1)
        with near, contextlib.suppress(OSError), socket.create_connection(target) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._ends.update((near, far))
            (back := threading.Thread(target=self._pump, args=(far, near), daemon=True)).start()
            self._pump(near, far)
            back.join()
            self._ends.difference_update((near, far))
            self._silenced.difference_update((near, far))

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**18):
                if source not in self._silenced:
                    self.seen += data[: 2**20 - len(self.seen)]
                    sink.sendall(data)
        with contextlib.suppress(OSError):
            if source not in self._silenced:
                sink.shutdown(socket.SHUT_RDWR)

    def go_half_open(self):
        self._silenced.update(self._ends)

    def cut(self, stay_down=False):
        self.up = not stay_down
        for end in list(self._ends):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
