import os
import sys

# `python -m` puts the working directory first, where a project's json.py would run in place of Python's.
if sys.path[0] == os.getcwd() and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]

from qdqlint.cli.start import start

sys.exit(start())
