"""`python -m burnish` is the `burnish` command."""

import sys

from burnish._cli import main

if __name__ == "__main__":
    sys.exit(main())
