"""The only ways through one sandbox's network namespace: its proxy, and the ports that are published.

The sandbox hands Anvil sockets that belong to its namespace. So Anvil listens and connects inside it, and no
relay runs there.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from anvil.core.cancel_token import CancelToken
from anvil.sandbox.bubblewrap import STOP_SECS, Bubblewrap, Container, cannot_start
from anvil.sandbox.hosts import Host, Hosts, RefusedError, Route, join
from anvil.sandbox.mounts import Mount

MAX_CONNECTIONS = 128  # For each listener. Further ones wait.
MAX_NOTES = 5
MAX_QUESTIONS = 5  # For each command.

Ask = Callable[[Host], bool]
_Serve = Callable[[socket.socket], object]


class Networked(Container):
    """A running sandbox with its proxy. Any thread may use it.

    ``ports`` are those to publish, or None for a sandbox to which ``--sandbox-port`` does not apply.
    """

    def __init__(
        self,
        bwrap: Bubblewrap,
        mounts: list[Mount],
        hosts: Hosts,
        ports: Sequence[int] | None,
        token: CancelToken,
    ) -> None:
        """Raises ``ToolError`` or ``CancelledError``."""
        self._hosts, self._can_publish = hosts, ports is not None
        self._unbound = list(dict.fromkeys(ports or ()))
        self._mentioned = set(ports or ())
        self._lock, self._asking = threading.Lock(), threading.Lock()
        self._open: set[socket.socket] | None = set()
        self._notes: dict[str, None] = {}
        self._ask: Ask | None = None
        self._declined: set[Host] = set()
        super().__init__(bwrap, mounts, token)
        try:
            for host in dict.fromkeys(hosts.on_loopback):
                with contextlib.suppress(OSError):  # It can still be reached through the proxy.
                    self._listen(self._inside(host.name), host, functools.partial(self._pass_out, host))
            self.proxy_port = self._listen(self._inside("127.0.0.1"), Host("127.0.0.1"), self._proxy)
        except (OSError, RuntimeError) as error:
            self.close()
            raise cannot_start(f"its proxy cannot listen: {error}") from None

    @contextlib.contextmanager
    def asking(self, ask: Ask) -> Iterator[None]:
        """Publish the ports, and put unlisted hosts to the user. The block ends once no question is open."""
        for port in self._unbound.copy():
            try:
                self._listen(socket.socket(), Host("127.0.0.1", port), functools.partial(self._pass_in, port))
                self._unbound.remove(port)
            except OSError as error:
                self._note(f"Port {port} is not published, so the user cannot open it: {error.strerror}.")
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
        with contextlib.suppress(OSError, ValueError):
            listening = self._request(b"ports")[0].split() if has_processes and self._can_publish else []
            if ports := sorted(set(map(int, listening)) - self._mentioned):
                self._mentioned.update(ports)
                flags = " ".join(f"--sandbox-port {port}" for port in ports[:MAX_NOTES])
                notes.append(
                    f"A server listens in the sandbox on port {', '.join(map(str, ports[:MAX_NOTES]))}. "
                    f"Only your commands can reach it. To open it, the user must start Anvil with {flags}."
                )
        return notes

    def stop(self) -> None:
        with self._lock:
            held, self._open = self._open or (), None
            for connection in held:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        super().stop()

    def _inside(self, address: str) -> socket.socket:
        """Return a TCP socket that belongs to the sandbox's network. Raises ``OSError``."""
        if not (fds := self._request(b"%d" % (socket.AF_INET6 if ":" in address else socket.AF_INET))[1]):
            raise OSError("the sandbox gave no socket")
        os.set_inheritable(fds[0], False)
        return socket.socket(fileno=fds[0])

    def _request(self, what: bytes) -> tuple[bytes, list[int]]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                socket.send_fds(self.control, [what], [theirs.fileno()])
            ours.settimeout(STOP_SECS)
            return socket.recv_fds(ours, 1 << 16, 1)[:2]

    def _listen(self, listener: socket.socket, at: Host, serve: _Serve) -> int:
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self._held(listener))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((at.name, at.port))
            listener.listen(socket.SOMAXCONN)
            port: int = listener.getsockname()[1]
            _spawn(self._accept, listener, serve, cleanup.pop_all())
        self._mentioned.add(port)
        return port

    def _accept(self, listener: socket.socket, serve: _Serve, cleanup: contextlib.ExitStack) -> None:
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
        with self._connect(host, "https").server as server:
            join(client, server)

    def _pass_in(self, port: int, client: socket.socket) -> None:
        for address in ("127.0.0.1", "::1"):  # A server on "localhost" may have taken either.
            with self._inside(address) as server:
                if server.connect_ex((address, port)) == 0:
                    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    join(client, server)
                    return

    def _connect(self, host: Host, scheme: str) -> Route:
        try:
            if not (self._hosts.allows(host) or self._is_approved(host)):
                name = Host(host.name) if host.port in (80, 443) else host
                raise RefusedError(
                    f"The sandbox refused a connection to {name}. To allow it, the user can start Anvil with "
                    f"--sandbox-host {name}."
                )
            route = self._hosts.connect(host, scheme)
        except RefusedError as error:
            self._note(str(error))
            raise
        except OSError as error:
            self._note(f"{host} is allowed, but could not be reached: {error.strerror or error}.")
            raise
        route.server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return route

    def _is_approved(self, host: Host) -> bool:
        with self._asking:  # A package manager opens many connections at once, which need one question.
            ask, may_ask = self._ask, host not in self._declined and len(self._declined) < MAX_QUESTIONS
            if ask and may_ask and not self._hosts.allows(host):
                if ask(host):
                    self._hosts.allowed += (host,)
                else:
                    self._declined.add(host)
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


def _spawn(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="anvil-proxy", daemon=True).start()
