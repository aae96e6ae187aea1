"""A loopback proxy in front of a throwaway server. It counts round trips, and loses and delays packets."""

import socket
import threading
import time
from contextlib import suppress

from sqlalchemy import make_url


class Proxy:
    def __init__(self, server):
        self.server = server
        """Where new connections go. Replace it for a failover."""
        self.round_trips = 0
        """How often a client has spoken after hearing from the server."""
        self.connections = 0
        self.delay = 0.0
        """Seconds for which each packet is held."""
        self.black_hole = False
        """Swallows packets, and leaves the connections open."""
        self._doomed = None
        self._pairs = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *exception):
        _shut(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def url(self, direct):
        """The URL of the same database as `direct`, through this proxy."""
        return make_url(direct).set(host="127.0.0.1", port=self.port, query={"sslmode": "disable"})

    def cut(self):
        """Closes every open connection."""
        for pair in list(self._pairs):
            _shut(*pair.ends)

    def silence(self):
        """From now on the open connections carry nothing, not even the news that one end has closed."""
        for pair in list(self._pairs):
            pair.is_silent = True

    def lose(self, half, trip=1):
        """Closes a connection in place of the "request" or the "reply" of the `trip`th round trip to come."""
        self._doomed = half, self.round_trips + trip

    def spare(self):
        """Calls off `lose`. True if the loss had not happened yet."""
        doomed, self._doomed = self._doomed, None
        return doomed is not None

    def _accept(self):
        with suppress(OSError):  # the listener was shut
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, socket.socket(socket.AF_UNIX) as upstream, suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            upstream.connect(f"{self.server.folder}/.s.PGSQL.{self.server.port}")
            pair = _Pair(client, upstream)
            self._pairs.add(pair)
            replies = threading.Thread(target=self._pump, args=[pair, "reply", upstream, client], daemon=True)
            replies.start()
            self._pump(pair, "request", client, upstream)
            replies.join()
            self._pairs.discard(pair)

    def _pump(self, pair, half, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if half == "request" and pair.last == "reply":
                    self.round_trips += 1
                pair.last = half
                if self._doomed == (half, self.round_trips):
                    self._doomed = None
                    break
                if self.delay:
                    time.sleep(self.delay)
                if not (self.black_hole or pair.is_silent):
                    sink.sendall(data)
        if not pair.is_silent:
            _shut(source, sink)


class _Pair:
    def __init__(self, *ends):
        self.ends, self.last, self.is_silent = ends, None, False


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
