"""Starts the bundled language server: `python -I serve.py`."""

import os
import sys

if __name__ == "__main__":
    # Not PYTHONPATH: the user's script would inherit it, and import our packages in place of theirs.
    sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), "libs"))

    from qdqlint.cli.main import main

    sys.exit(main(["serve"]))
