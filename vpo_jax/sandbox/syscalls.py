"""The seccomp filter that goes with Landlock, which by itself guards little but the content of files.

The filter lists what is allowed, so a call that a later kernel adds is refused. Any other call fails with ENOSYS, on
which the C library falls back to an older one. That covers sockets, io_uring, System V IPC, tracing and namespaces.
"""

import errno
import os
import socket
import tempfile

_ALLOWED = """
    read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek sendfile copy_file_range splice
    close close_range dup dup2 dup3 pipe pipe2 creat ftruncate fsync fdatasync fadvise64 flock umask
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
    getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink symlinkat
    mknod mknodat
    brk mmap munmap mremap mprotect madvise msync mincore membarrier mbind get_mempolicy
    fork vfork execve execveat exit exit_group wait4 waitid futex set_robust_list set_tid_address rseq arch_prctl
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack restart_syscall
    alarm pause getitimer setitimer timer_create timer_settime timer_gettime timer_delete
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd eventfd2
    sendto recvfrom sendmsg recvmsg shutdown getsockname getpeername getsockopt
    getpid getppid gettid getpgrp getpgid getsid getuid geteuid getgid getegid getresuid getresgid getgroups
    getrlimit setrlimit getrusage getpriority getcpu getrandom uname sysinfo
    sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_min sched_get_priority_max
"""
# These succeed and do nothing. Landlock cannot keep a change of mode, owner or time inside the scratch folder, and
# copying a file makes one. A run stays one process group, so that one signal ends it, however fast it forks.
_IGNORED = "chmod fchmod fchmodat chown fchown lchown fchownat utime utimes futimesat utimensat setsid setpgid"
_UNSUPPORTED = "listxattr llistxattr flistxattr getxattr lgetxattr fgetxattr setxattr lsetxattr fsetxattr fallocate"
_SIGNALS = "kill tkill tgkill"  # The warden rules on each, since Landlock can do so only from Linux 6.12.

_CLONE_PARENT_OR_NAMESPACES = 0x7E028000
_IOCTLS = (0x5401, 0x541B, 0x5421, 0x5450, 0x5451)  # TCGETS, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX
_FCNTLS = (*range(8), 1030)  # copies, flags and locks, but not F_SETOWN, which has the kernel signal any process
_PRCTLS = (15, 16)  # a thread's name


def compile_filter(landlock_version: int) -> tuple[int, bytes]:
    """As `Jail.seccomp`."""
    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))

    def add(action: int, names: str, *conditions: tuple[int, ...]) -> None:
        for name in names.split():
            if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) != -1:  # An older libseccomp lacks some names.
                rules.add_rule(action, name, *(seccomp.Arg(*condition) for condition in conditions))

    allow, equal, masked = seccomp.ALLOW, seccomp.EQ, seccomp.MASKED_EQ
    add(allow, _ALLOWED)
    add(seccomp.ERRNO(0), _IGNORED)
    add(seccomp.ERRNO(errno.EOPNOTSUPP), _UNSUPPORTED)
    add(seccomp.NOTIFY, _SIGNALS)
    add(allow, "clone", (0, masked, _CLONE_PARENT_OR_NAMESPACES, 0))
    add(allow, "prlimit64 sched_setaffinity", (0, equal, 0))  # Process 0 is the caller.
    add(allow, "setpriority", (0, equal, os.PRIO_PROCESS), (1, equal, 0))
    # A pair of datagram sockets could send to any address.
    add(allow, "socketpair", (0, equal, socket.AF_UNIX), (1, masked, 0xF, socket.SOCK_STREAM))
    for name, position, values in (("ioctl", 1, _IOCTLS), ("fcntl", 1, _FCNTLS), ("prctl", 0, _PRCTLS)):
        for value in values:
            add(allow, name, (position, equal, value))
    # Before its version 3, Landlock lets a file be truncated by its path, or by an `open` that is not for writing.
    add(allow, "truncate" if landlock_version >= 3 else "")
    for name, position in (("open", 1), ("openat", 2)):
        add(allow, name, (position, masked, os.O_ACCMODE | os.O_TRUNC, os.O_RDONLY))
        for mode in (os.O_WRONLY, os.O_RDWR):
            add(allow, name, (position, masked, os.O_ACCMODE, mode))
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return seccomp.resolve_syscall(seccomp.Arch.NATIVE, "seccomp"), file.read()
