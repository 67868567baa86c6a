import sys

from bittrue.cli import main

sys.exit(main())
