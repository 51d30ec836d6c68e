"""Files that are slow to make are made once in a run, whichever pytest worker needs them first."""

import json
import shutil

import xxhash
from filelock import FileLock


class SharedFolders:
    def __init__(self, root):
        self._root = root
        root.mkdir(exist_ok=True)

    def __call__(self, make, *key):
        """Return the folder for `key`, which `make(folder)` fills the first time. Do not change its files.

        The key is made of JSON values, and starts with a name.
        """
        digest = xxhash.xxh3_64_hexdigest(json.dumps(key, sort_keys=True).encode())
        folder, lock, done = (self._root / f"{key[0]}-{digest}{suffix}" for suffix in ("", ".lock", ".done"))
        with FileLock(lock):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)  # An earlier attempt may have failed halfway.
                folder.mkdir()
                make(folder)
                done.touch()
        return folder
