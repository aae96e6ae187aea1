"""Network delay on loopback: a proxy that holds back what clients send."""

import select
import socket
import time
from collections import deque
from contextlib import contextmanager, suppress

from sqlalchemy import make_url


def relay(listener, server, delay):
    """Packets in flight overlap, as on a network. `select` keeps microseconds, which event loops do not."""
    other_end, clients, held = {}, set(), deque()
    while True:
        timeout = max(0, held[0][0] - time.perf_counter()) if held else None
        for source in select.select([listener, *other_end], [], [], timeout)[0]:
            if source is listener:
                client, upstream = listener.accept()[0], socket.create_connection(server)
                for end in (client, upstream):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                other_end |= {client: upstream, upstream: client}
                clients.add(client)
                continue
            target, data = other_end[source], receive(source)
            if not data:
                del other_end[source]
            if source in clients:
                held.append((time.perf_counter() + delay, target, data))
            else:
                forward(target, data)
        while held and held[0][0] <= time.perf_counter():
            forward(*held.popleft()[1:])


def receive(source):
    try:
        return source.recv(1 << 16)
    except ConnectionError:
        return b""


def forward(target, data):
    """No data passes on the end of the stream."""
    with suppress(OSError):  # that end has gone
        if data:
            target.sendall(data)
        else:
            target.shutdown(socket.SHUT_RDWR)


@contextmanager
def delayed(url, seconds, processes):
    """A URL of the same database, with that much added to each round trip."""
    direct = make_url(url)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = processes.Process(target=relay, args=(listener, (direct.host, direct.port), seconds))
        process.start()
        try:
            yield direct.set(port=listener.getsockname()[1]).render_as_string(hide_password=False)
        finally:
            process.kill()
            process.join()
