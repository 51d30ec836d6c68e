"""The text that benchmarks run on."""

import json
import os
from pathlib import Path


def shared_folder() -> Path:
    return Path(os.environ.get("BLOCKDRAFT_DATA", "../shared"))


def find_inputs(name: str) -> Path | None:
    """A file, or a name under the `data` folder of `BLOCKDRAFT_DATA`."""
    candidates = (Path(name), shared_folder() / "data" / name)
    return next((path for path in candidates if path.is_file()), None)


def read_inputs(name: str) -> list[str]:
    """Lines of text, or the `source` field of JSON Lines."""
    if (path := find_inputs(name)) is None:
        print(f"Skipped: {name} is neither a file nor under $BLOCKDRAFT_DATA/data.")
        raise SystemExit
    with path.open(encoding="utf-8") as stream:
        lines = [line.removesuffix("\n") for line in stream if line.strip()]
    return [json.loads(line)["source"] for line in lines] if path.suffix == ".jsonl" else lines
