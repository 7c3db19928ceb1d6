import sys

from qwen_vl_safe.cli.main import main

sys.exit(main())
