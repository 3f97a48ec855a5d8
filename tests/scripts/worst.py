"""Scripts at their worst. None imports torch, and `# here` marks the line that is to blame."""

import textwrap
from dataclasses import dataclass, field

RESULTS = """
from qdqlint.report import Conversion
from qdqlint.worker import capture
capture.listener().compared(Conversion("eager", None))
"""
"""Gives a script results without the cost of importing torch."""
_PRELUDE = """\
import ctypes, io, os, resource, signal, subprocess, sys, threading, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
"""
_SHORT, _SMALL = {"timeout-s": 0.5}, {"memory-limit-mb": 100}

RUNAWAYS = """
def report(pid):
    os.write(2, f"pids {os.getpid()} {pid}\\n".encode())

report(os.getppid() if "--and-its-worker" in sys.argv else os.getpid())
for number in signal.Signals:
    if number not in (signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
report(subprocess.Popen(["sleep", "120"]).pid)
report(subprocess.Popen(["sleep", "120"], start_new_session=True).pid)
if middle := os.fork():
    os.waitpid(middle, 0)
else:
    os.setsid()
    report(subprocess.Popen(["sleep", "120"], start_new_session=True).pid)
    os._exit(0)
"""
"""Starts a child, one in a session of its own and a daemon, all deaf to signals."""
RUNAWAY_PIDS = 8
HOLDS_THE_GIL = "ctypes.PyDLL(None).sleep(120)  # here\n"


@dataclass(frozen=True)
class Case:
    body: str
    words: str | None = None
    """Of the one `script-error`. None for a script that is no trouble, and goes on to give results."""
    settings: dict = field(default_factory=dict)

    @property
    def text(self):
        return _PRELUDE + textwrap.dedent(self.body) + "\n" + ("" if self.words else RESULTS)

    @property
    def line(self):
        lines = enumerate(self.text.split("\n"), 1)
        return next((number for number, text in lines if text.endswith("# here")), 1)


CASES = {
    "syntax error": Case("def f(:  # here\n    pass", "SyntaxError"),
    "segfault": Case("def f():\n    ctypes.string_at(0)  # here\nf()", "SIGSEGV"),
    "segfault in a thread": Case(
        "def f():\n    ctypes.string_at(0)  # here\nthreading.Thread(target=f).start()", "SIGSEGV"
    ),
    "segfault without stderr": Case("os.close(2)\nctypes.string_at(0)  # here", "SIGSEGV"),
    "os._exit": Case("os._exit(7)  # here", "status 7"),
    "os._exit(0)": Case("os._exit(0)  # here", "status 0"),
    "exit in a library": Case("ctypes.CDLL(None).exit(5)", "status 5"),
    "sys.exit with words": Case("sys.exit('no checkpoint')  # here", "no checkpoint"),
    "endless loop": Case("while True: time.time()  # here", "`timeout-s`", _SHORT),
    "endless thread": Case(
        "def f():\n    time.sleep(120)  # here\nthreading.Thread(target=f).start()", "`timeout-s`", _SHORT
    ),
    "deaf, with the GIL and runaways": Case(RUNAWAYS + HOLDS_THE_GIL, "`timeout-s`", {"timeout-s": 1}),
    "input": Case("input('go on? ')  # here", "no keyboard input"),
    "our memory limit": Case("data = b'x' * (2 << 30)  # here", "over 100 MB", _SMALL),
    "our memory limit in a child": Case(
        """
        hog = "import time; data = b'x' * (200 << 20); time.sleep(120)"
        subprocess.run([sys.executable, "-c", hog])  # here
        """,
        "over 100 MB",
        _SMALL,
    ),
    "MemoryError": Case("bytearray(1 << 60)  # here", "ran out of memory"),
    "the kernel's SIGKILL": Case("os.kill(os.getpid(), signal.SIGKILL)", "when memory runs out"),
    "endless recursion": Case("def f():\n    os.environ.get('A'), f()  # here\nf()", "RecursionError"),
    "error without streams": Case("sys.stdout.close()\nsys.stderr.close()\n1 / 0  # here", "ZeroDivision"),
    "error in a thread": Case(
        "def f():\n    1 / 0  # here\nthreading.Thread(target=f).start()", "ZeroDivision"
    ),
    "error in a pool": Case(
        "import multiprocessing\ndef f(x):\n    1 / x  # here\nmultiprocessing.Pool(1).map(f, [0])",
        "ZeroDivision",
    ),
    "error that cannot be printed": Case(
        "class Odd(Exception):\n    __str__ = None\nraise Odd  # here", "Odd"
    ),
    "error of ten megabytes": Case("raise ValueError('\\udc80x' * 5_000_000)  # here", "ValueError"),
    "error through a wrapper of ours": Case("os.environ['NOT_SET_ANYWHERE']  # here", "KeyError"),
    "interrupts itself": Case("signal.raise_signal(signal.SIGINT)  # here", "KeyboardInterrupt"),
    "raw bytes": Case(
        "os.write(1, bytes(range(256)) * 99 + b'QDQ1\\0\\0\\0\\1 Content-Length: 9\\r\\n\\r\\n')"
    ),
    "children left behind": Case(RUNAWAYS),
    "closes every descriptor": Case(
        """
        os.closerange(0, 4096)
        for descriptor in range(64):
            try:
                os.close(descriptor)
            except OSError:
                pass
        """
    ),
    "replaces its streams": Case("sys.stdout, sys.stderr = object(), None"),
    "forks": Case(
        """
        for ending in (lambda: sys.exit(3), lambda: 1 / 0, lambda: ctypes.string_at(0)):
            if not (pid := os.fork()):
                ending()
            print(status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            assert status in (3, 1, -signal.SIGSEGV)
        """
    ),
    "lowers the recursion limit": Case(RESULTS + "sys.setrecursionlimit(28)"),
    "handles signals": Case(
        """
        for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        os.killpg(0, signal.SIGTERM)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        """
    ),
    "its alarm goes off while we measure": Case(
        """
        from qdqlint.worker import capture
        def give_up(*_):
            raise TimeoutError  # here
        signal.signal(signal.SIGALRM, give_up)
        with capture.listener().recording():
            signal.raise_signal(signal.SIGALRM)
        """,
        "TimeoutError",
    ),
    "stops itself": Case("signal.raise_signal(signal.SIGSTOP)", "`timeout-s`", _SHORT),
    "joins every thread": Case(
        "[each.join() for each in threading.enumerate() if each is not threading.current_thread()]"
    ),
}
