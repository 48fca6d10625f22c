"""The first process of a sandbox: it starts the commands that Anvil sends, and ends when Anvil hangs up.

The kernel then ends every other process of the sandbox, also if Anvil was killed. This file is given to a
bare interpreter as text, so it imports only the standard library, and of that only what loads quickly.

A job arrives as four descriptors: its channel, stdin, stdout and stderr. On the channel Anvil sends the
request and then any number of signals, a byte each. It is sent a line once the job has started, a line with
its exit code, and the end of file once nothing is left of it. The message "stop" ends every job, for good.
A message with one descriptor is answered there: with the listening "ports", or with a socket of that family.
"""

import _thread
import ctypes
import errno
import marshal
import os
import select
import signal
import socket
import struct
import sys

_libc = ctypes.CDLL(None, use_errno=True)

# For each machine: its name to seccomp, and the numbers of socket, socketpair, connect, seccomp, clone,
# unshare, add_key, request_key and keyctl.
_SYSCALLS = {
    "x86_64": (0xC000003E, 41, 53, 42, 317, 56, 272, 248, 249, 250),
    "aarch64": (0xC00000B7, 198, 199, 203, 277, 220, 97, 217, 218, 219),
}
_CLONE3, _NEW_USER = 435, 0x10000000
_LISTENER, _WAIT_KILLABLE = 8, 32
_SOCK_DIAG, _BY_FAMILY, _DUMP, _LISTENING = 4, 20, 0x301, 1 << 10
_IO_URING_SETUP = 425  # A ring can open sockets out of seccomp's sight.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_REFER, _RESOLVE_UNIX = 1 << 13, 1 << 16
_SET_DUMPABLE = 4


def _call(function: "ctypes._NamedFuncPointer", *arguments: int | bytes) -> int:
    result: int = function(*(each if isinstance(each, bytes) else ctypes.c_long(each) for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _landlock_version() -> int:
    try:
        return _call(_libc.syscall, _CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def _keep_to_own_sockets() -> None:
    """Any ruleset forbids moving a file between folders, unless that is granted again."""
    ruleset = _call(_libc.syscall, _CREATE_RULESET, struct.pack("Q", _REFER | _RESOLVE_UNIX), 8, 0)
    everywhere = os.open("/", os.O_PATH)
    _call(_libc.syscall, _ADD_RULE, ruleset, 1, struct.pack("=Qi", _REFER, everywhere), 0)
    _call(_libc.syscall, _RESTRICT_SELF, ruleset, 0)
    os.close(everywhere)
    os.close(ruleset)


def _filter_calls(unix_sockets: str, bans_userns: bool, flags: int = 0) -> int:
    """Refuse what no namespace covers: the keyring, a virtual machine's sockets and, if told, Unix ones.

    Those are "open", "supervised" or "banned". The filter binds only this thread, and what it starts.
    """
    if (machine := os.uname().machine) not in _SYSCALLS:
        raise OSError(f"it has no system call filter for {machine}")
    name, new_socket, new_pair, connect, seccomp, clone, unshare, *keyring = _SYSCALLS[machine]
    load, mask, equals, at_least, has_bits, answer = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
    allow, hand_over = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x7FC00000)
    missing, refuse = ((answer, 0, 0, 0x50000 | code) for code in (errno.ENOSYS, errno.EACCES))
    program = [(load, 0, 0, 4), (equals, 1, 0, name), missing]
    program += [(load, 0, 0, 0), (at_least, 0, 1, 1 << 30), missing]  # The x32 numbers.
    for number in (_IO_URING_SETUP, *keyring, *[_CLONE3] * bans_userns):
        program += [(equals, 0, 1, number), missing]
    for number in (clone, unshare) * bans_userns:
        program += [(equals, 0, 4, number), (load, 0, 0, 16), (has_bits, 0, 1, _NEW_USER), refuse, allow]
    if unix_sockets == "supervised":
        program += [(equals, 0, 1, connect), hand_over]
    # A datagram socket can send to any other without connecting.
    kinds = [(equals, 2, 0, socket.SOCK_STREAM), (equals, 1, 0, socket.SOCK_SEQPACKET)]
    streams_only = [(load, 0, 0, 24), (mask, 0, 0, 0xF), *kinds, refuse, allow]
    if unix_sockets != "open":
        program += [(equals, 0, 6, new_pair), *streams_only]
    program += [(equals, 1, 0, new_socket), allow, (load, 0, 0, 16), (equals, 0, 1, socket.AF_VSOCK), refuse]
    program += [(equals, 1, 0, socket.AF_UNIX), allow]
    program += {"open": [allow], "supervised": streams_only, "banned": [refuse]}[unix_sockets]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    return _call(_libc.syscall, seccomp, 1, flags, struct.pack("HP", len(program), ctypes.addressof(code)))


def _lock_down(landlock_needed: int, bans_userns: bool, connector: str) -> None:
    """``bans_userns`` does for an old bwrap what a new one does itself. ``connector`` is that file's text."""
    _call(_libc.prctl, _SET_DUMPABLE, 0, 0, 0, 0)  # No command may trace us, or take our descriptors.
    if _landlock_version() >= landlock_needed:
        _keep_to_own_sockets()
        _filter_calls("open", bans_userns)
        return
    module = type(sys)("connector")
    exec(connector, vars(module))
    inbox, outbox = os.pipe()
    _thread.start_new_thread(module.supervise, (inbox,))
    listener = -1
    for flags in (_LISTENER | _WAIT_KILLABLE, _LISTENER) if module.can_supervise() else ():
        try:
            listener = _filter_calls("supervised", bans_userns, flags)
            break
        except OSError:
            continue  # The kernel lacks a flag, or a container around us has the one listener.
    if listener < 0:
        _filter_calls("banned", bans_userns)
    os.write(outbox, b"%d" % listener)


def _answer(asker: socket.socket, what: bytes) -> None:
    if what != b"ports":
        with socket.socket(int(what)) as made:
            socket.send_fds(asker, [b"made"], [made.fileno()])
        return
    ports = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:  # /proc/net/tcp is slower.
        for family in (socket.AF_INET, socket.AF_INET6):
            request = (72, _BY_FAMILY, _DUMP, family, socket.IPPROTO_TCP, _LISTENING)
            kernel.send(struct.pack("=IHH8xBB2xI48x", *request))
            data = kernel.recv(1 << 16)
            while (head := struct.unpack_from("=IH", data))[1] == _BY_FAMILY:
                ports.append(b"%d" % struct.unpack_from("!H", data, 20)[0])
                data = data[head[0] :] or kernel.recv(1 << 16)
    asker.send(b" ".join(ports))


def _sessions() -> dict[int, set[int]]:
    """The process groups of each session in the sandbox."""
    found: dict[int, set[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            found.setdefault(os.getsid(int(name)), set()).add(os.getpgid(int(name)))
        except OSError:
            continue  # It has just ended.
    return found


def _end_all() -> None:
    """Our exit would do this too, but it also unmounts, which for an overlay waits for the disk."""
    try:
        os.kill(-1, signal.SIGKILL)
        while True:
            os.wait()
    except OSError:
        return


def _tell(channel: socket.socket, line: object) -> None:
    try:
        channel.sendall(f"{line}\n".encode(errors="replace"))
    except OSError:
        return  # Anvil has stopped listening to this job.


class Spawner:
    """Runs jobs, each in a session of its own, whose id is that of its first process."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._jobs: dict[int, socket.socket] = {}
        self._poll = select.poll()
        self._is_stopped = False

    def serve(self) -> None:
        woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # The first process gets only the signals it handles.
        self._poll.register(woken, select.POLLIN)
        self._poll.register(self._control, select.POLLIN)
        self._control.send(b"ready")
        while True:
            ready = {fd for fd, _ in self._poll.poll(1000 if self._jobs else None)}
            for leader, channel in list(self._jobs.items()):
                if channel.fileno() in ready:
                    self._signal(leader, channel)
            if self._control.fileno() in ready and not self._accept():
                return
            if woken in ready:
                os.read(woken, 1 << 16)
            if woken in ready or not ready:  # A process can also leave its session without ending.
                self._reap()

    def _accept(self) -> bool:
        try:
            size, fds, _, _ = socket.recv_fds(self._control, 32, 4)
        except ConnectionError:  # Anvil hung up with our last word unread.
            return False
        if size == b"stop":
            self._is_stopped = True
            _end_all()
            _tell(self._control, "stopped")
        elif len(fds) == 1:
            try:
                with socket.socket(fileno=fds.pop()) as asker:
                    _answer(asker, size)
            except OSError:
                return True  # Anvil sees the end of file.
        elif len(fds) == 4 and not self._is_stopped:
            for fd in fds:
                os.set_inheritable(fd, False)
            self._start(socket.socket(fileno=fds.pop(0)), int(size), fds)
        for fd in fds:
            os.close(fd)
        return bool(size)

    def _start(self, channel: socket.socket, size: int, streams: list[int]) -> None:
        try:
            request = bytearray()
            while len(request) < size and (more := channel.recv(size - len(request))):
                request += more
            argv, cwd, env = marshal.loads(request)
            os.chdir(cwd)
            leader = os.posix_spawn(
                argv[0],
                argv,
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, place) for place, fd in enumerate(streams)],
                setsid=True,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except (OSError, ValueError, EOFError) as error:
            _tell(channel, error)
            channel.close()
        else:
            self._jobs[leader] = channel
            self._poll.register(channel, select.POLLIN)
            _tell(channel, "started")

    def _signal(self, leader: int, channel: socket.socket) -> None:
        try:
            number = channel.recv(1)
        except OSError:
            number = b""
        for group in _sessions().get(leader, ()):
            try:
                os.killpg(group, number[0] if number else signal.SIGKILL)
            except OSError:
                continue
        if not number:
            self._drop(leader)

    def _reap(self) -> None:
        ended = {}
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended[child[0]] = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            pass
        sessions = _sessions()
        for leader, channel in list(self._jobs.items()):
            if leader in ended:
                _tell(channel, f"{ended[leader]} {int(leader in sessions)} {int(len(sessions) > 1)}")
            if leader not in sessions:
                self._drop(leader)

    def _drop(self, leader: int) -> None:
        self._poll.unregister(self._jobs[leader])
        self._jobs.pop(leader).close()


if __name__ == "__main__":
    try:
        _lock_down(int(sys.argv[1]), sys.argv[2] == "False", sys.argv[3])
    except OSError as problem:
        sys.exit(str(problem))
    Spawner(socket.socket(fileno=os.dup(0))).serve()
    os._exit(0)
