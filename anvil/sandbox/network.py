"""The only ways through one sandbox's network namespace: its proxy, and the ports that are published.

The sandbox hands Anvil sockets that belong to its namespace. So Anvil listens and connects inside it, and no
relay runs there.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from anvil.sandbox.bubblewrap import Container
from anvil.sandbox.hosts import Host, Hosts, RefusedError

MAX_CONNECTIONS = 128  # For each listener. Further ones wait.
MAX_NOTES = 5
MAX_QUESTIONS = 5  # For each command.

Ask = Callable[[Host], bool]


class Network:
    """Any thread may use it. ``ports`` are those to publish, or None for a sandbox that has no such flag."""

    def __init__(self, container: Container, hosts: Hosts, ports: Sequence[int] | None) -> None:
        """Raises ``OSError``."""
        self._container, self._hosts, self._ports = container, hosts, ports
        self._unbound = list(dict.fromkeys(ports or ()))
        self._mentioned = set(ports or ())
        self._lock, self._asking = threading.Lock(), threading.Lock()
        self._open: set[socket.socket] | None = set()
        self._notes: dict[str, None] = {}
        self._ask: Ask | None = None
        self._declined: set[Host] = set()
        container.on_close.callback(self._close)
        for host in dict.fromkeys(hosts.on_loopback):
            with contextlib.suppress(OSError):  # It can still be reached through the proxy.
                self._listen(self._inside(host.name), host, functools.partial(self._pass_out, host))
                self._mentioned.add(host.port)
        self.proxy_port = self._listen(self._inside("127.0.0.1"), Host("127.0.0.1"), self._proxy)
        self._mentioned.add(self.proxy_port)

    @contextlib.contextmanager
    def asking(self, ask: Ask | None) -> Iterator[None]:
        """Put hosts that are not allowed to the user meanwhile. It ends once no question is open."""
        self._publish()
        self._ask, self._declined = ask, set()
        try:
            yield
        finally:
            self._ask = None
            with self._asking:
                self._declined = set()

    def take_notes(self, *, has_processes: bool) -> list[str]:
        """Return what was refused since the last call, and name each new port that is not published."""
        with self._lock:
            notes, self._notes = list(self._notes), {}
        if has_processes and self._ports is not None:
            with contextlib.suppress(OSError, ValueError):
                if ports := sorted(self._container.listening() - self._mentioned):
                    self._mentioned.update(ports)
                    flags = " ".join(f"--sandbox-port {port}" for port in ports[:MAX_NOTES])
                    notes.append(
                        f"A server listens in the sandbox on port {', '.join(map(str, ports[:MAX_NOTES]))}. "
                        "Only your commands can reach it. To open it, "
                        f"the user must start Anvil with {flags}."
                    )
        return notes

    def _publish(self) -> None:
        for port in self._unbound.copy():
            try:
                self._listen(socket.socket(), Host("127.0.0.1", port), functools.partial(self._pass_in, port))
                self._unbound.remove(port)
            except OSError as error:
                self._note(f"Port {port} is not published, so the user cannot open it: {error.strerror}.")

    def _inside(self, address: str) -> socket.socket:
        return self._container.new_socket(socket.AF_INET6 if ":" in address else socket.AF_INET)

    def _listen(self, listener: socket.socket, at: Host, serve: Callable[[socket.socket], object]) -> int:
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self._held(listener))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((at.name, at.port))
            listener.listen(socket.SOMAXCONN)
            port: int = listener.getsockname()[1]
            _spawn(self._accept, listener, serve, cleanup.pop_all())
        return port

    def _accept(
        self, listener: socket.socket, serve: Callable[[socket.socket], object], cleanup: contextlib.ExitStack
    ) -> None:
        room = threading.Semaphore(MAX_CONNECTIONS)

        def attend(client: socket.socket) -> None:
            try:
                with contextlib.suppress(OSError, RuntimeError), self._held(client):
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    serve(client)
            finally:
                room.release()

        with cleanup:
            while room.acquire() and self._open is not None:
                try:
                    _spawn(attend, listener.accept()[0])
                except (OSError, RuntimeError):  # It was shut down, or descriptors or threads are short.
                    room.release()
                    if self._open is not None:
                        time.sleep(0.05)

    def _proxy(self, client: socket.socket) -> None:
        from anvil.sandbox.proxy import serve

        serve(client, self._connect)

    def _pass_out(self, host: Host, client: socket.socket) -> None:
        from anvil.sandbox.proxy import join

        with self._connect(host, "https")[0] as server:
            join(client, server)

    def _pass_in(self, port: int, client: socket.socket) -> None:
        from anvil.sandbox.proxy import join

        for address in ("127.0.0.1", "::1"):  # A server on "localhost" may have taken either.
            with self._inside(address) as server:
                if server.connect_ex((address, port)) == 0:
                    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    join(client, server)
                    return

    def _connect(self, host: Host, scheme: str) -> tuple[socket.socket, list[tuple[str, str]] | None]:
        try:
            if not (self._hosts.allows(host) or self._is_approved(host)):
                name = Host(host.name) if host.port in (80, 443) else host
                raise RefusedError(
                    f"The sandbox refused a connection to {name}. To allow it, the user can start Anvil with "
                    f"--sandbox-host {name}."
                )
            server, for_proxy = self._hosts.connect(host, scheme)
        except RefusedError as error:
            self._note(str(error))
            raise
        except OSError as error:
            self._note(f"{host} is allowed, but could not be reached: {error.strerror or error}.")
            raise
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return server, for_proxy

    def _is_approved(self, host: Host) -> bool:
        with self._asking:  # A package manager opens many connections at once, which need one question.
            ask, may_ask = self._ask, host not in self._declined and len(self._declined) < MAX_QUESTIONS
            if ask and may_ask and not self._hosts.allows(host):
                self._hosts.allow(host) if ask(host) else self._declined.add(host)
        return self._hosts.allows(host)

    def _note(self, text: str) -> None:
        with self._lock:
            if len(self._notes) < MAX_NOTES:
                self._notes[text] = None

    @contextlib.contextmanager
    def _held(self, connection: socket.socket) -> Iterator[None]:
        """Close a socket afterwards, and have it shut down if the sandbox ends first."""
        with connection:
            with self._lock:
                if (held := self._open) is None:
                    raise OSError("the sandbox has ended")
                held.add(connection)
            try:
                yield
            finally:
                with self._lock:
                    held.discard(connection)

    def _close(self) -> None:
        with self._lock:
            held, self._open = self._open or (), None
            for connection in held:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def _spawn(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="anvil-proxy", daemon=True).start()
