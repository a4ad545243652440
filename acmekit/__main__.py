"""`python -m acmekit`."""

import sys

from acmekit.cli import main

if __name__ == "__main__":
    sys.exit(main())
