import sys

from fastloader.cli import main

sys.exit(main())
