import sys

from qdqlint.cli.main import main

sys.exit(main())
