"""Run a script on the emulated device: ``python -m emulator SCRIPT [ARGUMENT ...]``."""

import runpy
import sys

from . import install

install()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
