"""`python -m jppo` is the command `jppo`."""

import sys

from jppo.cli import main

if __name__ == "__main__":
    sys.exit(main())
