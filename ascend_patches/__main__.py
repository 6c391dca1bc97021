import sys

from ascend_patches.cli.main import main

sys.exit(main())
