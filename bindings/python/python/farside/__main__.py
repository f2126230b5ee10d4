"""The `farside` command."""

import signal
import sys

from . import _native


def main() -> int:
    # The command does not come back to the interpreter until it ends, so Ctrl-C must end the process itself.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(sys.argv[1:], sys.executable)


if __name__ == "__main__":
    sys.exit(main())
