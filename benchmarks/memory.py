"""Peak memory at batch 1, loading included: each side in a process of its own, without torch. Linux only."""

import json
import re
import subprocess
import sys

from benchmarks.peers import converted
from blockdraft import Generator, Options
from blockdraft.export.checks.parity import load_origin

_START = """
import json, sys
sys.modules.update(torch=None, transformers=None)
job = json.load(sys.stdin)
"""
_SIDES = {
    "CTranslate2": """
import ctranslate2, tokenizers
tokenizer = tokenizers.Tokenizer.from_str(job["tokenizer"])
translator = ctranslate2.Translator(job["converted"], intra_threads=job["threads"])
sources = [list(map(tokenizer.id_to_token, ids)) for ids in job["sources"]]
translator.translate_batch(sources, beam_size=1, max_batch_size=1)
""",
    "Blockdraft": """
from blockdraft import Generator, Options
generator = Generator.load(job["bundle"], backend="cpu", precision=job["precision"], threads=job["threads"])
options = Options(batch_size=1, drafter=job["drafter"])
generator.runtime.prepare_drafters(options)
generator.generate_from_ids(job["sources"], options)
""",
}
_END = 'print(open("/proc/self/status").read())'


def peak_megabytes(script: str, job: dict[str, object]) -> float:
    command = [sys.executable, "-c", _START + script + _END]
    status = subprocess.check_output(command, input=json.dumps(job), text=True)
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def peaks(generator: Generator, texts: list[str]) -> dict[str, float]:
    checkpoint = load_origin(generator.bundle)
    job = {
        "bundle": str(generator.bundle.folder),
        "converted": str(converted(checkpoint, generator)),
        "tokenizer": checkpoint.tokenizer.backend_tokenizer.to_str(),
        "sources": [generator.prompter.build(text, Options(truncate=True)).source_ids for text in texts],
        "precision": generator.precision,
        "threads": generator.threads,
    }
    return {
        "CTranslate2": peak_megabytes(_SIDES["CTranslate2"], job),
        "plain decoding": peak_megabytes(_SIDES["Blockdraft"], job | {"drafter": "none"}),
        "with the 4-bit drafter": peak_megabytes(_SIDES["Blockdraft"], job | {"drafter": "auto"}),
    }
