"""The numbers of the system calls that the sandbox makes or allows, and a way to make one."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import NamedTuple

# name:x86-64:AArch64. The newer architecture has only the newer form of many calls.
_NUMBERS = """
    access:21: alarm:37: arch_prctl:158: bind:49:200 brk:12:214 capget:125:90 capset:126:91
    chdir:80:49 clock_getres:229:114 clock_gettime:228:113 clock_nanosleep:230:115 clone:56:220
    close:3:57 close_range:436:436 copy_file_range:326:285 creat:85: dup:32:23 dup2:33: dup3:292:24
    epoll_create:213: epoll_create1:291:20 epoll_ctl:233:21 epoll_pwait:281:22 epoll_pwait2:441:441
    epoll_wait:232: eventfd:284: eventfd2:290:19 execve:59:221 exit:60:93 exit_group:231:94
    faccessat:269:48 faccessat2:439:439 fadvise64:221:223 fallocate:285:47 fchdir:81:50 fcntl:72:25
    fdatasync:75:83 fork:57: fstat:5:80 fstatfs:138:44 fsync:74:82 ftruncate:77:46
    futex:202:98 futex_waitv:449:449 get_mempolicy:239:236 getcpu:309:168 getcwd:79:17 getdents:78:
    getdents64:217:61 getegid:108:177 geteuid:107:175 getgid:104:176 getgroups:115:158
    getitimer:36:102 getpeername:52:205 getpgrp:111: getpid:39:172 getppid:110:173
    getpriority:140:141 getrandom:318:278 getresgid:120:150 getresuid:118:148 getrlimit:97:163
    getrusage:98:165 getsockname:51:204 getsockopt:55:209 gettid:186:178 gettimeofday:96:169
    getuid:102:174 ioctl:16:29 kill:62:129 landlock_add_rule:445:445
    landlock_create_ruleset:444:444 landlock_restrict_self:446:446 link:86: linkat:265:37
    listen:50:201 lseek:8:62 lstat:6: madvise:28:233 mbind:237:235 membarrier:324:283
    memfd_create:319:279 mincore:27:232 mkdir:83: mkdirat:258:34 mlock:149:228 mlock2:325:284
    mmap:9:222 mprotect:10:226 mremap:25:216 msync:26:227 munlock:150:229 munmap:11:215
    nanosleep:35:101 newfstatat:262:79 open:2: openat:257:56 pause:34: pipe:22: pipe2:293:59
    pkey_alloc:330:289 pkey_free:331:290 pkey_mprotect:329:288 poll:7: ppoll:271:73 prctl:157:167
    pread64:17:67 preadv:295:69 preadv2:327:286 prlimit64:302:261 pselect6:270:72 pwrite64:18:68
    pwritev:296:70 pwritev2:328:287 read:0:63 readlink:89: readlinkat:267:78 readv:19:65
    recvfrom:45:207 recvmsg:47:212 rename:82: renameat:264:38 renameat2:316:276
    restart_syscall:219:128 rmdir:84: rseq:334:293 rt_sigaction:13:134 rt_sigpending:127:136
    rt_sigprocmask:14:135 rt_sigreturn:15:139 rt_sigsuspend:130:133 rt_sigtimedwait:128:137
    sched_get_priority_max:146:125 sched_get_priority_min:147:126 sched_getaffinity:204:123
    sched_getparam:143:121 sched_getscheduler:145:120 sched_setaffinity:203:122
    sched_setparam:142:118 sched_setscheduler:144:119 sched_yield:24:124 seccomp:317:277 select:23:
    sendfile:40:71 sendmsg:46:211 sendto:44:206 set_mempolicy:238:237 set_robust_list:273:99
    set_tid_address:218:96 setitimer:38:103 setpriority:141:140 setrlimit:160:164 setsockopt:54:208
    shutdown:48:210 sigaltstack:131:132 signalfd4:289:74 socket:41:198 socketpair:53:199 stat:4:
    statfs:137:43 statx:332:291 symlink:88: symlinkat:266:36 sysinfo:99:179 tgkill:234:131
    time:201: timer_create:222:107 timer_delete:226:111 timer_getoverrun:225:109
    timer_gettime:224:108 timer_settime:223:110 timerfd_create:283:85 timerfd_gettime:287:87
    timerfd_settime:286:86 times:100:153 umask:95:166 uname:63:160 unlink:87: unlinkat:263:35
    unshare:272:97 vfork:58: wait4:61:260 waitid:247:95 write:1:64 writev:20:66
"""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


class Architecture(NamedTuple):
    audit: int  # how seccomp names it
    numbers: dict[str, int | None]


def _column(index: int) -> dict[str, int | None]:
    rows = (entry.split(":") for entry in _NUMBERS.split())
    return {row[0]: int(row[index]) if row[index] else None for row in rows}


ARCHITECTURES = {
    "x86_64": Architecture(0xC000_003E, _column(1)),
    "aarch64": Architecture(0xC000_00B7, _column(2)),
}


@functools.cache
def native() -> Architecture:
    machine = os.uname().machine
    if machine not in ARCHITECTURES or sys.maxsize < 2**32:
        raise OSError(f"it needs a 64-bit Python on x86-64 or AArch64, and this is {machine}")
    return ARCHITECTURES[machine]


def syscall(name: str, *arguments: object) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = _libc.syscall(native().numbers[name], *words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result
