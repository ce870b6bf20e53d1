"""Runs a full-screen program, and prints its screen once every pattern matches that: screen.py PROGRAM PATTERN..."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import sys
import termios
import time

import pyte

ROWS, COLUMNS = 40, 240
PATIENCE_S = 60

program, *patterns = sys.argv[1:]
pid, terminal = pty.fork()
if pid == 0:
    fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
    os.execvpe(program, [program], {**os.environ, "TERM": "xterm", "LC_ALL": "C.UTF-8"})

screen = pyte.Screen(COLUMNS, ROWS)
stream, deadline, missing = pyte.ByteStream(screen), time.monotonic() + PATIENCE_S, patterns
try:
    while missing and time.monotonic() < deadline:
        if select.select([terminal], [], [], 1)[0]:
            stream.feed(os.read(terminal, 1 << 16))
        missing = [pattern for pattern in patterns if not re.search(pattern, "\n".join(screen.display))]
finally:
    os.kill(pid, signal.SIGKILL)
    print("\n".join(line.rstrip() for line in screen.display))
sys.exit(f"these never showed: {missing}" if missing else 0)
