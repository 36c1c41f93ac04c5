"""The seccomp filter that lists the system calls which a confined program may make. It refuses all others.

On the oldest kernels that have Landlock, it guards only the content of files. This filter closes what that leaves open,
in the same way on every kernel: sockets, other processes, and the modes, owners and times of files.
"""

import ctypes
import errno
import fcntl
import os
import resource
import socket
import termios

import seccompy
from seccompy import Action, ArgCmp, CmpOp, Filter, FilterFlag
from seccompy.notify import Listener, Notification, RespFlag

from opsd.confinement.program import SandboxError

MAX_PROCESSES = 32  # how many processes one program may start over its whole life

# `setsid` and `setpgid` are left out, so that one signal to a program's process group ends all that it started.
_ALLOWED = {
    "memory": "brk mmap mremap munmap mprotect madvise msync mbind get_mempolicy",
    "descriptors": "read readv pread64 write writev pwrite64 lseek close close_range dup dup3 pipe2 eventfd2 sendfile",
    "open files": "fstat fstatfs ftruncate fsync fdatasync fadvise64 getdents64",
    "paths": "newfstatat statx faccessat faccessat2 readlinkat getcwd chdir fchdir umask",
    "folders": "mkdirat unlinkat renameat renameat2",
    "socket pairs": "sendto sendmsg recvfrom recvmsg shutdown getsockname getpeername getsockopt",
    "waiting": "futex ppoll pselect6 epoll_create1 epoll_ctl epoll_pwait nanosleep clock_nanosleep sched_yield",
    "clocks": "clock_gettime clock_getres gettimeofday times getrusage getitimer setitimer",
    "signal handlers": "rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait",
    "life": "execve exit exit_group wait4 waitid set_tid_address set_robust_list rseq sigaltstack restart_syscall",
    "identity": "getpid getppid gettid getuid geteuid getgid getegid getgroups getrlimit",
    "machine": "uname sysinfo getcpu getrandom sched_getaffinity",
}
_ALLOWED_ON_X86 = (
    "arch_prctl stat lstat access readlink mkdir rmdir unlink rename dup2 pipe poll select epoll_wait time alarm pause"
)
_IOCTLS = (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD)
# Not F_SETOWN, which would have the kernel signal any process.
_FCNTLS = (
    fcntl.F_DUPFD,
    fcntl.F_DUPFD_CLOEXEC,
    fcntl.F_GETFD,
    fcntl.F_SETFD,
    fcntl.F_GETFL,
    fcntl.F_SETFL,
    fcntl.F_GETLK,
    fcntl.F_SETLK,
)
_CLONE_THREAD = 0x00010000
_CLONE_PARENT = 0x00008000
_CLONE_NAMESPACES = 0x7E020000
_SOCKET_TYPE = 0xF  # the bits of a socket's type that are no flags
_GET_NOTIFICATION_SIZES = 3
_SIGNALLING = ("kill", "tkill", "tgkill")


def system_call_filter() -> Filter:
    """Build and compile the seccomp filter for confined programs.

    Loading it returns a listener, through which a `Gatekeeper` decides on new processes and on signals. A kernel
    without such listeners raises a `SandboxError`.
    """
    # This call also has seccompy search for the C library, which a confined child could no longer do.
    if not seccompy.flag_supported(FilterFlag.NEW_LISTENER):
        raise SandboxError("the kernel offers no seccomp filters with a listener")
    # ENOSYS makes the C library fall back from a newer call, such as `clone3`, to one whose arguments a filter can see.
    rules = Filter(default=Action.ERRNO | errno.ENOSYS, flags=FilterFlag.NEW_LISTENER)
    for names in _ALLOWED.values():
        for name in names.split():
            rules.allow(name)
    _allow_opening(rules, "openat", flags_index=2)

    for request in _IOCTLS:
        rules.allow("ioctl", args={1: request})
    rules.errno("ioctl", errno.ENOTTY)
    for command in _FCNTLS:
        rules.allow("fcntl", args={1: command})

    # asyncio needs a pair of sockets. A stream stays with its peer, where a datagram could be sent to any address.
    is_stream = ArgCmp(1, CmpOp.MASKED_EQ, socket.SOCK_STREAM, _SOCKET_TYPE)
    rules.allow("socketpair", args=[ArgCmp(0, CmpOp.EQ, socket.AF_UNIX), is_stream])
    rules.errno("socket", errno.EPERM)

    # A program may read its limits. It may set only its stack's, since root could raise the others.
    rules.allow("prlimit64", args={0: 0, 2: 0})
    rules.allow("prlimit64", args={0: 0, 1: resource.RLIMIT_STACK})
    rules.errno("prlimit64", errno.EPERM)

    # Threads are allowed, and new processes go to the gatekeeper. A clone into new namespaces, or as a sibling of the
    # caller, matches neither rule and is refused.
    clone_flags = _CLONE_THREAD | _CLONE_PARENT | _CLONE_NAMESPACES
    rules.allow("clone", args=[ArgCmp(0, CmpOp.MASKED_EQ, _CLONE_THREAD, clone_flags)])
    rules.notify("clone", args=[ArgCmp(0, CmpOp.MASKED_EQ, 0, clone_flags)])
    for name in _SIGNALLING:
        rules.notify(name)
    rules.allow("seccomp", args={0: _GET_NOTIFICATION_SIZES})  # seccompy asks, just after it has loaded the filter

    if seccompy.arch() == "x86_64":  # it has older forms of many calls, which aarch64 never had
        for name in _ALLOWED_ON_X86.split():
            rules.allow(name)
        _allow_opening(rules, "open", flags_index=1)
        rules.notify("fork")
        rules.notify("vfork")
    _ = rules.program  # compiles it here, and not in each child that loads it
    return rules


def _allow_opening(rules: Filter, name: str, flags_index: int) -> None:
    """Allow the system call `name`, which opens files, only in the modes that Landlock checks on every kernel.

    Landlock would let through a mode that neither reads nor writes, and before Linux 6.2 one that truncates a file
    opened for reading. `flags_index` is the position of the call's flags among its arguments.
    """
    rules.allow(name, args=[ArgCmp(flags_index, CmpOp.MASKED_EQ, os.O_RDONLY, os.O_ACCMODE | os.O_TRUNC)])
    for mode in (os.O_WRONLY, os.O_RDWR):
        rules.allow(name, args=[ArgCmp(flags_index, CmpOp.MASKED_EQ, mode, os.O_ACCMODE)])
    rules.errno(name, errno.EACCES)


class Gatekeeper:
    """The judge of the system calls that a filter cannot decide alone: starting a process, and sending a signal.

    A program may start up to `MAX_PROCESSES` processes, and may signal only its own process group, `group`.
    """

    def __init__(self, listener: Listener, group: int) -> None:
        self._listener = listener
        self._group = group
        self._processes_started = 0

    def answer(self) -> None:
        """Receive one pending system call from the listener, and either let it continue or make it fail."""
        try:
            call = self._listener.recv()
            error_number = self._refusal_errno(call)
            if error_number:
                self._listener.respond(call.id, error=error_number)
            else:
                self._listener.respond(call.id, flags=RespFlag.CONTINUE)
        except seccompy.SeccompError as failure:
            if failure.errno != errno.ENOENT:  # which means that the caller has been ended or interrupted since
                raise

    def _refusal_errno(self, call: Notification) -> int | None:
        """Return the errno with which to refuse a signal or a new process, or None to allow it.

        Each attempt to start a process counts towards `MAX_PROCESSES`.
        """
        if seccompy.syscall_name(call.nr) in _SIGNALLING:
            target = ctypes.c_int(call.args[0]).value
            return None if self._is_within_program(target) else errno.ESRCH
        self._processes_started += 1
        return errno.EAGAIN if self._processes_started > MAX_PROCESSES else None

    def _is_within_program(self, target: int) -> bool:
        """Return whether `target`, the pid argument of a call such as `kill`, names only the program's processes."""
        if target <= 0:  # these name a process group, or every process
            return target in (0, -self._group)
        try:
            return os.getpgid(target) == self._group
        except (ProcessLookupError, PermissionError):
            return False
