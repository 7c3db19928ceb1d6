import sys

from qwen_vl_safe._cli.main import main

sys.exit(main())
