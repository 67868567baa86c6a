"""`python -m bittrue` runs the command line."""

import sys

from bittrue.cli import main

sys.exit(main())
