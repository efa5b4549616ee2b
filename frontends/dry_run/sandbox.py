"""Runs a command where it can change no file and reach no other machine. Linux 5.12 or later.

This file is a program of its own, since only a process with one thread can enter namespaces:

    python -I -S sandbox.py CONTROL_FD SCRATCH COMMAND...

- **Files.** Every file system is seen through an overlay whose upper layer is in SCRATCH. Writes
  succeed and can be read back, and the real files never change. Sockets and pipes in those file
  systems lead nowhere.
- **Network.** There is only a loopback interface of its own. One socket that listens on it is
  handed to the parent, which serves downloads there.
- **Devices and processes.** It sees no GPU, disk or terminal, and no process but its own. All its
  processes end with the command, or with the parent.

On CONTROL_FD it sends one JSON message: `refused` with the reason, or `hidden` with the file
systems that could not be overlaid, and the socket. The command runs only after the second.
"""

import ctypes
import fcntl
import json
import os
import re
import signal
import socket
import stat
import struct
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

GATEWAY_PORT = 61080

_NEW_MOUNTS, _NEW_IPC, _NEW_USER = 0x20000, 0x8000000, 0x10000000
_NEW_HOST_NAME, _NEW_PIDS, _NEW_NETWORK = 0x4000000, 0x20000000, 0x40000000
_NO_SUID, _NO_DEVICES, _BIND, _RECURSIVE, _PRIVATE = 2, 4, 0x1000, 0x4000, 0x40000
_SET_DEATH_SIGNAL, _DROP_CAPABILITY, _NO_NEW_PRIVILEGES = 1, 24, 38
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _DETACH = 442, -100, 0x8000, 2
_SET_INTERFACE_FLAGS = 0x8914
_FILE_CAPABILITIES = (0, 1, 3, 4)
"""What root keeps, to work on other users' files: CHOWN, DAC_OVERRIDE, FOWNER and FSETID."""
_KERNEL_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"))
_SMALL_FILE = 2**20


def _call(name: str, *arguments: object) -> None:
    """A function of the C library, which raises as those of `os` do."""
    given = [os.fsencode(a) if isinstance(a, str | Path) else a for a in arguments]
    given = [ctypes.c_long(a) if isinstance(a, int) else a for a in given]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*given) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")


def _mount(kind: str, target: Path, options: str = "") -> None:
    _call("mount", kind, target, kind, _NO_SUID | _NO_DEVICES, options)


def _bind_read_only(source: Path, target: Path) -> None:
    _call("mount", source, target, None, _BIND | _RECURSIVE, None)
    read_only = struct.pack("4Q", 1, 0, 0, 0)
    _call("syscall", _MOUNT_SETATTR, _AT_CWD, target, _AT_RECURSIVE, read_only, len(read_only))


def _enter_namespaces() -> bool:
    """Gives whether that took a user namespace, as it does for all but root."""
    kinds = _NEW_MOUNTS | _NEW_IPC | _NEW_HOST_NAME | _NEW_PIDS | _NEW_NETWORK
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", kinds)
    except PermissionError:
        _call("unshare", kinds | _NEW_USER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        return True
    return False


def _mount_points() -> set[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = (line.split()[4] for line in lines)
    paths = (re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), path) for path in escaped)
    return {Path(os.fsdecode(path)) for path in paths}


class _Mirror:
    """Builds a copy-on-write view of all file systems, to become the root."""

    def __init__(self, scratch: Path, is_unprivileged: bool) -> None:
        self.root, self.hidden = scratch / "root", list[str]()
        self._mounts, self._layers, self._numbers = _mount_points(), scratch / "layers", count()
        self._is_unprivileged = is_unprivileged
        folders = (os.getcwd(), "~", "/tmp", "/var/tmp", os.environ.get("TMPDIR", "/tmp"))
        self._writable = [Path(os.path.expanduser(folder)).resolve() for folder in folders]
        self.root.mkdir()
        self._layers.mkdir()
        self._choose_layers(scratch)

    def _choose_layers(self, scratch: Path) -> None:
        """Writes go to disk if an overlay can have its upper layer there, or else to memory."""
        (empty := scratch / "empty").mkdir()
        try:
            self._overlay(empty, empty)
        except OSError:
            _mount("tmpfs", self._layers)
            self._overlay(empty, empty)

    def target(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def add(self, path: Path) -> None:
        """A folder, with all that is mounted below it."""
        below = {m for m in self._mounts if path in m.parents}
        try:
            self._overlay(path, self.target(path))
        except OSError:
            # Without privileges, a folder that has mounts below it cannot be a lower layer.
            if not below:
                raise
            _mount("tmpfs", self.target(path), "mode=755")
            entries = list(path.iterdir())
        else:
            entries = [mount for mount in below if below.isdisjoint(mount.parents)]
        for entry in entries:
            try:
                self._add_entry(entry)
            except OSError:
                self.hidden.append(str(entry))

    def _add_entry(self, path: Path) -> None:
        target, status = self.target(path), path.lstat()
        if stat.S_ISLNK(status.st_mode):
            target.symlink_to(path.readlink())
        elif stat.S_ISDIR(status.st_mode):
            target.mkdir(exist_ok=True)
            if path not in _KERNEL_FOLDERS:
                self.add(path)
        elif stat.S_ISREG(status.st_mode) and status.st_size <= _SMALL_FILE:
            target.write_bytes(path.read_bytes())
            target.chmod(stat.S_IMODE(status.st_mode))
        elif stat.S_ISREG(status.st_mode):
            target.touch()
            _bind_read_only(path, target)

    def _overlay(self, lower: Path, target: Path) -> None:
        layer = self._layers / str(next(self._numbers))
        upper, work = layer / "upper", layer / "work"
        work.mkdir(parents=True)
        upper.mkdir()
        if self._is_unprivileged:
            # Other users' folders cannot be copied up, so those on the way to ours are made now.
            for folder in self._writable:
                if lower in folder.parents and folder.is_dir():
                    (upper / folder.relative_to(lower)).mkdir(parents=True, exist_ok=True)
        # Descriptors stand for the paths, which may have commas and colons.
        handles = [os.open(folder, os.O_PATH) for folder in (lower, upper, work)]
        names = ("lowerdir", "upperdir", "workdir")
        options = [f"{name}=/proc/self/fd/{handle}" for name, handle in zip(names, handles)]
        options += ["volatile", "userxattr" if self._is_unprivileged else "redirect_dir=on"]
        try:
            _mount("overlay", target, ",".join(options))
        finally:
            for handle in handles:
                os.close(handle)

    def add_kernel_folders(self) -> None:
        proc, system, devices = map(self.target, _KERNEL_FOLDERS)
        _mount("proc", proc)
        for name in ("sys", "sysrq-trigger", "irq", "bus"):
            if (proc / name).exists():
                _bind_read_only(proc / name, proc / name)
        _bind_read_only(Path("/sys"), system)
        _mount("tmpfs", devices, "mode=755")
        for name in ("null", "zero", "full", "random", "urandom"):
            (devices / name).touch()
            _bind_read_only(Path("/dev", name), devices / name)
        for name, number in (("fd", ""), ("stdin", "0"), ("stdout", "1"), ("stderr", "2")):
            (devices / name).symlink_to(f"/proc/self/fd/{number}")
        (devices / "shm").mkdir()
        self.add(Path("/dev/shm"))


def _confine_files(scratch: Path, is_unprivileged: bool) -> list[str]:
    folder = os.getcwd()
    _call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    mirror = _Mirror(scratch, is_unprivileged)
    mirror.add(Path("/"))
    mirror.add_kernel_folders()
    if any(Path(folder).is_relative_to(hidden) for hidden in mirror.hidden):
        raise OSError(f"the file system of {folder} cannot be a layer of an overlay")
    os.chdir(mirror.root)
    _call("pivot_root", ".", ".")
    _call("umount2", ".", _DETACH)
    os.chdir(folder)
    return mirror.hidden


def _listen_on_loopback() -> socket.socket:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", 1))
    return socket.create_server(("127.0.0.1", GATEWAY_PORT))


def _drop_privileges() -> None:
    last = int(Path("/proc/sys/kernel/cap_last_cap").read_text())
    for capability in set(range(last + 1)).difference(_FILE_CAPABILITIES):
        _call("prctl", _DROP_CAPABILITY, capability, 0, 0, 0)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    header = ctypes.create_string_buffer(struct.pack("2I", 0x20080522, 0))
    held = ctypes.create_string_buffer(24)
    _call("capget", header, held)
    kept = struct.unpack_from("I", held)[0] & sum(1 << bit for bit in _FILE_CAPABILITIES)
    _call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def _fork_and_wait() -> None:
    """Returns in the child. The parent reaps processes until that child ends, and ends like it."""
    if child := os.fork():
        while (ended := os.wait())[0] != child:
            pass
        status = os.waitstatus_to_exitcode(ended[1])
        os._exit(status if status >= 0 else 128 - status)
    _call("prctl", _SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


def _main(control_fd: str, scratch: str, *command: str) -> None:
    with socket.socket(fileno=int(control_fd)) as control:
        try:
            is_unprivileged = _enter_namespaces()
            _call("prctl", _SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
            _fork_and_wait()  # The child is the namespace's first process, and its end ends all.
            hidden = _confine_files(Path(scratch), is_unprivileged)
            listener = _listen_on_loopback()
            _drop_privileges()
        except OSError as error:
            control.send(json.dumps({"refused": error.strerror or str(error)}).encode())
            sys.exit(1)
        with listener:
            message = json.dumps({"hidden": hidden[:20]}).encode()
            socket.send_fds(control, [message], [listener.fileno()])
    _fork_and_wait()
    with suppress(OSError):  # If memory runs out, the script goes before the user's other work.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.execv(command[0], command)


if __name__ == "__main__":
    _main(*sys.argv[1:])
