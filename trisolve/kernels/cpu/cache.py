"""The disk cache of the Numba kernels. Whatever state it is in costs time at worst.

Numba's own cache numbers its files without a lock, trusts what it loads, and misses changes to the
files that a kernel imports. Here an entry is one file, named for all that its code depends on, and
it opens with a digest of that key and of its contents. Any other file is compiled again.
"""

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, config, serialize

_VERSIONS = sys.version, np.__version__, numba.__version__, llvmlite.__version__
_SETTINGS = "OPT", "BOUNDSCHECK", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "SLP_VECTORIZE"


def _read_sources(package: Path) -> str | None:
    """A digest of a folder's Python files; None where they cannot be read, as in a zip file."""
    with suppress(OSError):
        if paths := sorted(package.glob("*.py")):
            parts = (sha256(path.read_bytes()).digest() for path in paths)
            return sha256(b"".join(parts)).hexdigest()
    return None


_imported_sources = cache(_read_sources)


def folder() -> Path:
    """Where the entries are kept."""
    chosen = config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(chosen, "trisolve")


class KernelCache(caching.NullCache):
    """What a Numba dispatcher asks before it compiles a signature, and tells afterwards.

    A kernel may use what its own folder and this one define, and nothing else of the package.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._module, self._name = function.__module__, function.__name__
        self._folders = Path(__file__).parent, Path(function.__globals__["__file__"]).parent
        # Now, while the files are the ones that this process imports.
        self._sources = [*map(_imported_sources, self._folders)]

    def _entry(self, signature: Any, context: Any) -> tuple[Path, bytes]:
        """The entry's path and key."""
        processor = context.codegen().magic_tuple()
        settings = [getattr(config, name) for name in _SETTINGS]
        facts = self._module, self._name, signature, self._sources, _VERSIONS, processor, settings
        key = repr(facts).encode()
        return folder() / f"{self._name}-{sha256(key).hexdigest()[:32]}", key

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()  # It defines the symbols that the code calls.
        with suppress(Exception):
            path, key = self._entry(signature, context)
            stored = path.read_bytes() if path.is_file() else b""
            digest, contents = stored[:32], stored[32:]
            if digest == sha256(key + contents).digest():
                return compiler.CompileResult._rebuild(context, *pickle.loads(contents))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        # After an upgrade under a running process, its code may be partly old and partly new.
        known = all(self._sources) and self._sources == [*map(_read_sources, self._folders)]
        if not known or result.library.has_dynamic_globals:  # Those are addresses in this process.
            return
        with suppress(Exception):
            path, key = self._entry(signature, result.target_context)
            contents = serialize.dumps(result._reduce())
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.urandom(8).hex()}")
            try:
                draft.write_bytes(sha256(key + contents).digest() + contents)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
