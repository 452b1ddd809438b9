import sys

from distinfer.cli.main import main

sys.exit(main())
