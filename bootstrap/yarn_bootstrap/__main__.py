import sys

from yarn_bootstrap.cli.main import main

sys.exit(main())
