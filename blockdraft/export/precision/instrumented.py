"""Running instrumented graphs with teacher forcing, to inspect their activations."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.engines.onnx_runtime.session import session_options
from blockdraft.engines.padding import padded
from blockdraft.engines.rows import Source
from blockdraft.engines.threads import available_threads
from blockdraft.export.graphs.graph import Numerics, WeightFile
from blockdraft.export.graphs.writing import Writers
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.results import Result, Transcript
from blockdraft.speech.audio import RATE, Samples
from blockdraft.text.prompt import Prompt

_ID_LISTS = (contract.BANNED, contract.PENALISED, contract.NAMED_IDS)

Example = tuple[Source, list[int]]  # the inputs of the encoder and of the decoder
Values = dict[str, NDArray[Any]]


def as_example(prompt: Prompt, result: Result) -> Example:
    tokens = [prompt.rules.start_token or 0, *result.token_ids]
    return Source.of_ids(prompt.source_ids), tokens[: result.generated_tokens or 1]


def heard_example(generator: Generator, samples: Samples, result: Transcript, options: Options) -> Example:
    """Return a recording's first window, with its prompt and the segments that lie in it."""
    whisper = generator.speech.whisper
    language = result.language or next(iter(whisper.speech.languages), "en")
    tokens = whisper.prefix(language, options, whisper.prompt_ids(options.prompt), timestamps=not options.raw)
    tokens += [
        token for each in result.segments if each.end * RATE <= whisper.window for token in each.token_ids
    ]
    source = whisper.source(samples[: whisper.window], raw=options.raw)._replace(encodings=None)
    return source, tokens[: 2 * whisper.max_context]


def decoded_examples(generator: Generator, inputs: list[Any], options: Options) -> list[Example]:
    """Decode the inputs, which are texts, or for a model of speech, arrays of samples."""
    if generator.bundle.manifest.speech:
        pairs = zip(inputs, generator.transcribe(inputs, options), strict=True)
        return [heard_example(generator, samples, result, options) for samples, result in pairs]
    prompts = [generator.prompter.build(text, replace(options, truncate=True)) for text in inputs]
    results = generator.generate_from_ids([prompt.source_ids for prompt in prompts], options)
    return list(map(as_example, prompts, results))


class InstrumentedGraph:
    def __init__(self, model: bytes, weights_folder: Path) -> None:
        options = session_options(available_threads())
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(weights_folder)
        )
        # In the order written, each peak is taken as its tensor is made, and the tensor need not be kept.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self.switches: list[str] = [arg.name for arg in self._session.get_inputs() if not arg.shape]

    def run(self, examples: list[Example], given: Mapping[str, NDArray[Any]]) -> Values:
        """Run each example as one block, with empty caches and no rules but a ban on token 0."""
        sources, blocks = [source for source, _ in examples], [tokens for _, tokens in examples]
        rows, width = (tokens := padded(blocks)).shape
        values = {
            contract.SOURCE_IDS: padded([source.ids or [0] for source in sources]),
            contract.SOURCE_FEATURES: np.array([source.features for source in sources]),
            contract.SOURCE_LENGTHS: np.array([source.length for source in sources]),
            contract.ALLOWED_RANGES: np.zeros((rows, width, 4), np.int64),
            contract.TOKENS: tokens,
            contract.CACHE_POSITIONS: np.zeros(rows, np.int64),
            contract.POSITION_IDS: np.tile(np.arange(width), (rows, 1)),
            contract.ATTENTION_MASK: np.tile(np.tri(width, dtype=bool), (rows, 1, 1)),
            **dict.fromkeys((contract.TOP_K, contract.ALL_LOGITS), np.zeros(1, np.int64)),
            **dict.fromkeys(_ID_LISTS, np.zeros((rows, width, 1), np.int64)),
            **given,
        }
        for arg in (inputs := self._session.get_inputs()):
            if "capacity" in arg.shape and arg.name not in values:
                values[arg.name] = np.zeros((rows, arg.shape[1], width, arg.shape[3]), np.float32)
        outputs = self._session.run(None, {arg.name: values[arg.name] for arg in inputs})
        return dict(zip((arg.name for arg in self._session.get_outputs()), outputs, strict=True))


@contextmanager
def open_instrumented(
    writers: Writers, numerics: Numerics, scratch: Path
) -> Iterator[tuple[InstrumentedGraph, InstrumentedGraph]]:
    """Yield an encoder and a decoder, whose weights lie in a temporary folder under `scratch`."""
    with TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as name:
        with (Path(name) / "weights").open("wb") as stream:
            shared = WeightFile(stream, numerics)
            encoder, decoder = writers.encoder(shared), writers.decoder(shared)
        yield (
            InstrumentedGraph(encoder.serialise("weights"), Path(name)),
            InstrumentedGraph(decoder.serialise("weights"), Path(name)),
        )
