"""`python -m allcomm -n 4 script.py`: the launcher `allcomm run`, for Python programs."""

import sys

from . import _native

if __name__ == "__main__":
    sys.exit(_native.launch(sys.executable, sys.argv[1:]))
