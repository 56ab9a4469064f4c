"""Runs the `vlp` commands in its last argument, a JSON list, one after another in the launcher's processes."""

import json
import sys

from vlp.cli import main

for command in json.loads(sys.argv[-1]):
    main(command)
