#!/usr/bin/env python
"""The wheel's `attnprep` command: runs the program that lies within the package."""

import importlib.util
import os
import sys

package = importlib.util.find_spec("attnprep")  # Importing it would take longer than most commands.
assert package is not None and package.origin is not None
program = os.path.join(os.path.dirname(package.origin), "_bundle/bin/attnprep")
os.execv(program, [program, *sys.argv[1:]])
