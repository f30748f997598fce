"""`python -m allcomm -n 4 script.py`: the launcher `allcomm run`, for Python programs."""

import signal
import sys

from . import _native

if __name__ == "__main__":
    # Python ignores this signal, and the ranks would inherit that.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    sys.exit(_native.launch(sys.executable, sys.argv[1:]))
