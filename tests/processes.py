"""Fresh Python processes, for what depends on how one starts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import trisolve


def python(*arguments, cwd=None, **environment):
    """All that the process printed."""
    command, env = [sys.executable, *arguments], os.environ | environment
    done = subprocess.run(command, cwd=cwd, env=env, text=True, capture_output=True, timeout=300)
    return done.stdout + done.stderr


def install(folder):
    """A copy of the package, which a process that starts in the folder imports."""
    source = Path(trisolve.__file__).parent
    return shutil.copytree(source, folder / "trisolve", ignore=lambda *_: ["__pycache__"])
