"""`python -m benchmarks` prints the table."""

import sys

from benchmarks.table import main

sys.exit(main())
