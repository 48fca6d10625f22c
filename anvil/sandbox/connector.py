"""Keeps commands from the host's Unix sockets on a kernel whose Landlock cannot. It runs in the spawner.

Seccomp cannot read a socket's path, so it hands every ``connect`` to a thread here. That thread reads the
address once, checks it, and makes the call itself, so a command cannot swap the address after the check.
Like the spawner, this file is given to a bare interpreter as text.
"""

import _thread
import ctypes
import errno
import fcntl
import os
import socket
import struct

_libc = ctypes.CDLL(None, use_errno=True)
_RECEIVE, _SEND, _IS_VALID = 0xC0502100, 0xC0182101, 0x80082102
_GET_FD = 438
_SOCK_DIAG, _BY_FAMILY, _DUMP, _SHOW_FILE, _FILE = 4, 20, 0x301, 2, 1
_PRIVATE = (b"/tmp", b"/run", b"/dev")  # No process of the host has these mounts.


def can_supervise() -> bool:
    """Tell whether this process may take the descriptors of its children, which Yama can forbid."""
    try:
        os.close(_take(os.getpid(), 0))
        yama = "/proc/sys/kernel/yama/ptrace_scope"
        return not os.path.exists(yama) or int(_read(yama)) < 2
    except OSError:
        return False


def supervise(inbox: int) -> None:
    """Answer the calls of the listener whose number comes through a pipe. This thread must have no filter."""
    listener = int(os.read(inbox, 16))
    while listener >= 0:
        try:
            fcntl.ioctl(listener, _RECEIVE, request := bytearray(80))
        except OSError:
            continue  # The caller has died, or was interrupted.
        try:
            _thread.start_new_thread(_answer, (listener, request))  # A connect may block.
        except RuntimeError:
            _answer(listener, request)


def _answer(listener: int, request: bytearray) -> None:
    key, thread, fd, pointer, size = struct.unpack_from("=QI20xi4xQI", request)
    opened: list[int] = []
    try:
        process = int(_read(f"/proc/{thread}/status").partition(b"\nTgid:")[2].split()[0])
        opened.append(own := _take(process, fd))
        opened.append(memory := os.open(f"/proc/{thread}/mem", os.O_RDONLY))
        address = os.pread(memory, min(size, 128), pointer)
        fcntl.ioctl(listener, _IS_VALID, struct.pack("Q", key))
        # An abstract name starts with a NUL, and belongs to the network namespace.
        if address[:2] == struct.pack("H", socket.AF_UNIX) and (path := address[2:].partition(b"\0")[0]):
            path = path.replace(b"/proc/self/", b"/proc/%d/" % thread, 1)
            opened.append(file := os.open(os.path.join(b"/proc/%d/cwd" % thread, path), os.O_PATH))
            if not _is_ours(file):
                raise OSError(errno.EACCES, "")
            address = address[:2] + b"/proc/self/fd/%d\0" % file
        code = ctypes.get_errno() if _libc.connect(own, address, len(address)) else 0
    except Exception as error:
        code = getattr(error, "errno", None) or errno.EINVAL
    for each in opened:
        os.close(each)
    try:
        fcntl.ioctl(listener, _SEND, struct.pack("=QqiI", key, 0, -code, 0))
    except OSError:
        return


def _is_ours(file: int) -> bool:
    """Tell whether a socket lies on a private mount, or was bound in this network namespace."""
    path, point, device = os.readlink(b"/proc/self/fd/%d" % file), b"", b""
    for fields in map(bytes.split, _read("/proc/self/mountinfo").splitlines()):
        place = fields[4].decode("unicode_escape").encode("latin-1")
        if (path + b"/").startswith(place.rstrip(b"/") + b"/") and len(place) >= len(point):
            point, device = place, fields[2]
    major, minor = map(int, device.split(b":"))
    return point in _PRIVATE or (os.fstat(file).st_ino & 0xFFFFFFFF, major << 20 | minor) in _bound()


def _bound() -> set[tuple[int, ...]]:
    """Ask the kernel for the inode and the device of each socket file of this network namespace."""
    found: set[tuple[int, ...]] = set()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.send(struct.pack("=IHH8xB3xi4xI8x", 40, _BY_FAMILY, _DUMP, socket.AF_UNIX, -1, _SHOW_FILE))
        data = b""
        while True:
            data = data or kernel.recv(1 << 16)
            size, kind = struct.unpack_from("=IH", data)
            if kind != _BY_FAMILY:
                return found
            if size >= 44 and struct.unpack_from("=H", data, 34)[0] == _FILE:
                found.add(struct.unpack_from("=II", data, 36))
            data = data[(size + 3) & ~3 :]


def _take(process: int, fd: int) -> int:
    handle = os.pidfd_open(process)
    taken: int = _libc.syscall(*map(ctypes.c_long, (_GET_FD, handle, fd, 0)))
    os.close(handle)
    if taken < 0:
        raise OSError(ctypes.get_errno(), "")
    return taken


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
