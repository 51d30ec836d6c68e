"""Decoders from text to text, set up alike: the same device, precision, threads, rules and truncation."""

import json
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import ctranslate2
import torch

from blockdraft import Generator, Options
from blockdraft.bundle.manifest import Rules
from blockdraft.checkpoints import cache_folder
from blockdraft.export.checks.reference import Reference
from blockdraft.export.readers.checkpoint import Checkpoint

ROOT = Path(__file__).parents[1]

# It uses only the public interface, which every revision has.
_BLOCKDRAFT = """
import json, sys
from blockdraft import Generator, Options
bundle, precision, options = json.loads(sys.argv[1])
if hasattr(Options, "raw"):  # Revisions without this option are always raw.
    options["raw"] = True
generator = Generator.load(bundle, backend="cpu", precision=precision)
for line in sys.stdin:
    results = generator.generate(json.loads(line), Options(**options))
    assert not any(row.error for row in results), results
    rows = [[row.text, row.token_ids, row.generated_tokens, row.verifier_passes] for row in results]
    print(json.dumps(rows), flush=True)
"""
_CTRANSLATE2 = """
import json, sys
sys.modules.update(torch=None, transformers=None)
import ctranslate2
translator = ctranslate2.Translator(**json.loads(sys.argv[1]))
for line in sys.stdin:
    results = translator.translate_batch(**json.loads(line))
    print(json.dumps([result.hypotheses[0] for result in results]), flush=True)
"""
DTYPES = {"fp32": "float32", "fp16": "float16", "int8": "int8"}


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]  # without the start token and the final EOS
    tokens: int = 0  # with the final EOS; counted only where passes are
    passes: int = 0


class Decoder(Protocol):
    def __call__(self, texts: list[str]) -> list[Output]: ...


class Blockdraft:
    def __init__(self, generator: Generator, options: Options) -> None:
        self._generator, self._options = generator, options

    def __call__(self, texts: list[str]) -> list[Output]:
        results = self._generator.generate(texts, self._options)
        if errors := [result.error for result in results if result.error]:
            raise SystemExit(errors[0])
        return [
            Output(result.text, result.token_ids, result.generated_tokens, result.verifier_passes)
            for result in results
        ]


class Worker:
    """A script in a process of its own, which answers lines of JSON and ends with the stack."""

    def __init__(self, stack: ExitStack, script: str, settings: object, folder: Path = ROOT) -> None:
        command, pipe = [sys.executable, "-c", script, json.dumps(settings)], subprocess.PIPE
        self._process = stack.enter_context(
            subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, text=True)
        )

    def ask(self, question: object) -> list:
        print(json.dumps(question), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


class Process:
    """Blockdraft's code in a folder, run by a process of its own."""

    def __init__(
        self, stack: ExitStack, code: Path, bundle: Path, precision: str, options: dict[str, object]
    ) -> None:
        self._worker = Worker(stack, _BLOCKDRAFT, [str(bundle.resolve()), precision, options], code)

    def __call__(self, texts: list[str]) -> list[Output]:
        return [Output(*row) for row in self._worker.ask(texts)]


def installed(stack: ExitStack, revision: str) -> Path:
    """Return a folder with a git revision's code and kernels. A folder that has them is returned as it is."""
    if Path(revision).is_dir():
        return Path(revision)
    folder = Path(stack.enter_context(TemporaryDirectory()))
    # pip would take a name such as HEAD for a branch.
    commit = subprocess.check_output(["git", "rev-parse", revision], cwd=ROOT, text=True).strip()
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*install, f"git+{ROOT.as_uri()}@{commit}"], check=True)
    return folder


class Transformers:
    def __init__(self, checkpoint: Checkpoint, like: Generator, options: Options) -> None:
        torch.set_num_threads(like.threads)
        manifest, dtype = like.bundle.manifest, getattr(torch, DTYPES[like.precision])
        # Loaded again rather than cast, so that `transformers` keeps in FP32 what it knows to overflow.
        model = type(checkpoint.model).from_pretrained(
            checkpoint.name, revision=checkpoint.revision, dtype=dtype
        )
        checkpoint = replace(checkpoint, model=model.to("cuda" if like.runtime.backend.gpu else "cpu"))
        self._reference = Reference(checkpoint, manifest, options)
        self._eos_tokens = manifest.rules.eos_tokens

    def __call__(self, texts: list[str]) -> list[Output]:
        reference, outputs = self._reference, []
        inputs = reference.tokenizer.pad(
            {"input_ids": [reference.tokenise(text) for text in texts]}, return_tensors="pt"
        )
        for ids in reference.model.generate(**inputs.to(reference.model.device), **reference.settings)[
            :, 1:
        ].tolist():
            ids = ids[: next((at for at, token in enumerate(ids) if token in self._eos_tokens), None)]
            outputs.append(Output(reference.tokenizer.decode(ids, skip_special_tokens=True), ids))
        return outputs


def converted(checkpoint: Checkpoint, like: Generator) -> Path:
    """CTranslate2's model, stored in the precision that it will run in."""
    folder = cache_folder() / "ctranslate2" / f"{like.bundle.manifest.model.fingerprint}-{like.precision}"
    if not (folder / "model.bin").exists():
        converter = ctranslate2.converters.TransformersConverter(checkpoint.name)
        converter.convert(str(folder), quantization=DTYPES[like.precision], force=True)
    return folder


class CTranslate2:
    """It has a process of its own, since a translator is much slower in one that has run another before."""

    def __init__(self, stack: ExitStack, checkpoint: Checkpoint, like: Generator, options: Options) -> None:
        manifest = like.bundle.manifest
        translator = {
            "model_path": str(converted(checkpoint, like)),
            "device": "cuda" if like.runtime.backend.gpu else "cpu",
            "compute_type": DTYPES[like.precision],
            "intra_threads": like.threads,
        }
        self._worker = Worker(stack, _CTRANSLATE2, translator)
        self._reference = Reference(checkpoint, manifest, options)
        self._tokenizer = checkpoint.tokenizer
        self._rules, self._batch_size = manifest.rules, options.batch_size
        self._length_penalty = 1 if options.length_penalty is None else options.length_penalty
        self._beams = options.num_beams

    def __call__(self, texts: list[str]) -> list[Output]:
        tokenizer = self._tokenizer
        sources = [tokenizer.convert_ids_to_tokens(self._reference.tokenise(text)) for text in texts]
        outputs = self._worker.ask({"source": sources, **self._settings(self._rules, len(texts))})
        rows = [tokenizer.convert_tokens_to_ids(pieces) for pieces in outputs]
        return [Output(tokenizer.decode(ids, skip_special_tokens=True), ids) for ids in rows]

    def _settings(self, rules: Rules, rows: int) -> dict[str, object]:
        pieces = self._tokenizer.convert_ids_to_tokens
        banned = [pieces(list(phrase)) for phrase in (*rules.banned_phrases, *zip(rules.suppressed))]
        return {
            "beam_size": self._beams,
            "length_penalty": self._length_penalty,
            "max_batch_size": self._batch_size,  # it sorts by length first
            "max_input_length": 0,  # already truncated
            # CTranslate2 cannot force EOS, so it stops where that would come.
            "max_decoding_length": rules.max_new_tokens - (rules.forced_eos is not None),
            "min_decoding_length": rules.min_new_tokens,
            "no_repeat_ngram_size": rules.no_repeat_ngram,
            "repetition_penalty": rules.repetition_penalty,
            "suppress_sequences": banned or None,
            "target_prefix": None if rules.forced_bos is None else [pieces([rules.forced_bos])] * rows,
        }
