"""`python -m bridges`."""

import sys

from bridges._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
