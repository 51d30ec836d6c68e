"""The schema of `manifest.json`. `formats.py` brings the manifests of older bundles into it.

Checksums of the encoded `Model`, `Rules`, `Text` and `Tuning` identify stored jobs and training runs. So a
field that is added to one of these must be left out of the JSON while it is unset.
"""

import re
from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field, structs

TokenId = Annotated[int, Meta(ge=0)]
Count = Annotated[int, Meta(ge=1)]
Duration = Annotated[float, Meta(gt=0)]

GPU_INT8 = "int8-qdq"  # the graphs that `--precision int8` stands for on TensorRT
FUSED, ONNX_RUNTIME = "fused", "onnxruntime"  # the CPU's two engines, as a `Setup` names them
CPU_PRECISIONS = ("fp32", "int8")  # The CPU only simulates the others.
NO_LANGUAGE = "none"  # As a target language, this forces no token.

_TAGGED_CODE = re.compile(r">>(\S{1,40})<<|__([a-z]{2,3}(?:[_-]\w{2,8})?)__|<2([a-zA-Z][\w-]{1,38})>")
_TEXT_FILES = {
    "bytes": {"vocabulary"},
    "tokenizers": {"tokenizer"},
    "sentencepiece": {"source", "target", "vocabulary"},
    "moses": {"merges", "vocabulary"},
}


class File(Struct, frozen=True):
    name: Annotated[str, Meta(pattern=r"^\w[\w.-]*$")]  # never a path: nothing outside the bundle is touched
    size: int
    xxh3: str


class Origin(Struct, frozen=True):
    """Where the checkpoint came from: a Hub id, or a folder or file relative to the bundle."""

    name: str
    revision: str | None = None
    folder: str | None = None
    task: str | None = None
    source_language: str | None = None  # Marian's tokenizer names these two.
    target_language: str | None = None
    base: str | None = None  # an adapter's base, if the user named one: a Hub id, or a relative folder


class Model(Struct, frozen=True):
    family: str
    parameters: int
    encoder_layers: Count
    decoder_layers: Count
    decoder_heads: Count
    head_size: Count
    source_vocabulary: Count
    target_vocabulary: Count
    max_source_tokens: Count
    decoder_positions: Count | None  # None with relative positions, which set no limit
    candidates: Count  # best tokens that a pass returns for each position by default; the highest beta
    fingerprint: str  # a checksum of the checkpoint's weights, whatever graphs or precisions hold them


class Rules(Struct, frozen=True, kw_only=True):
    """The checkpoint's generation rules. Lengths count generated tokens, the final EOS included."""

    start_token: TokenId | None  # None where the target language's token starts the decoder
    eos_tokens: tuple[TokenId, ...]
    max_new_tokens: Count
    min_new_tokens: int = 0
    forced_bos: TokenId | None = None
    forced_eos: TokenId | None = None
    no_repeat_ngram: int = 0
    no_source_ngram: int = 0
    repetition_penalty: float = 1.0
    suppressed: tuple[TokenId, ...] = ()
    suppressed_at_start: tuple[TokenId, ...] = ()
    banned_phrases: tuple[tuple[TokenId, ...], ...] = ()
    sequence_bias: tuple[tuple[tuple[TokenId, ...], float], ...] | UnsetType = UNSET
    encoder_repetition_penalty: Annotated[float, Meta(gt=0)] | UnsetType = UNSET


class SearchSettings(Struct, frozen=True, kw_only=True):
    """What the checkpoint asks for, under the names of `transformers`. Decoding is greedy unless asked."""

    num_beams: Count = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    do_sample: bool = False
    num_beam_groups: Count = 1

    @property
    def advice(self) -> str | None:
        if self.do_sample:
            return "The checkpoint asks for sampling. Decoding is greedy unless you give --temperature."
        if self.num_beam_groups > 1:
            asked = "The checkpoint sets num_beam_groups, and Blockdraft has no diverse beam search"
            return f"{asked}. Decoding is greedy, and --num-beams N gives plain beams."
        if self.num_beams > 1:
            asked = f"The checkpoint asks for {self.num_beams} beams"
            return f"{asked}. Decoding is greedy unless you give --num-beams auto."
        return None


class Purpose(Struct, frozen=True):
    """What a model does in one task. A language is an ISO 639 code, or None if it is not fixed or known."""

    kind: Literal["translation", "summarisation", "transcription", "other"]
    source_language: str | None = None
    target_language: str | None = None

    def __str__(self) -> str:
        sides = ("from", self.source_language), ("to", self.target_language)
        return " ".join([self.kind, *(f"{word} {code}" for word, code in sides if code)])


OTHER = Purpose("other")


class Task(Struct, frozen=True, kw_only=True):
    """What a checkpoint sets for one of its tasks, or for none."""

    prefix: str = ""
    purpose: Purpose
    rules: Rules
    search: SearchSettings
    target_lang: str | None = None  # the language whose token the task's rules force


class Languages(Struct, frozen=True):
    tokens: dict[str, TokenId]
    # Where the target language goes: the first output token, the decoder's start, or the source's front.
    target_slot: Literal["forced_bos", "start_token", "source"]
    default_source: str | None = None  # its token stands in `Text.before` or `Text.after`
    default_target: str | None = None
    spellings: dict[str, str] | UnsetType = UNSET  # how a source spells each code, if not as Marian does

    def spelling(self, code: str) -> str:
        return (self.spellings or {}).get(code, f">>{code}<<")


class Text(Struct, frozen=True, kw_only=True):
    """How text becomes ids and back."""

    kind: Literal["tokenizers", "sentencepiece", "bytes", "moses"]
    files: dict[str, File]
    prefix: str = ""
    before: tuple[TokenId, ...] = ()  # special tokens around every source
    after: tuple[TokenId, ...] = ()
    clean_up_spaces: bool = False
    languages: Languages | None = None

    @property
    def starts_with_language(self) -> bool:
        return self.languages is not None and self.languages.target_slot == "start_token"


class Speech(Struct, frozen=True, kw_only=True):
    """What Whisper hears, and the tokens that prompt it. Timestamps follow `no_timestamps` to the end."""

    mel_bins: Count
    encoder_fingerprint: str  # A sibling with the same one reads this encoder's states.
    languages: dict[str, TokenId]  # This is empty if the model knows only English, and so is `tasks`.
    tasks: dict[Literal["transcribe", "translate"], TokenId]
    default_language: str | None = None  # Fine-tuning may have fixed these two.
    translates: bool = False
    previous_text: TokenId
    no_speech: TokenId
    no_timestamps: TokenId
    max_initial_timestamp: Annotated[int, Meta(ge=0)] | None = None

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1


class PieceTables(Struct, frozen=True):
    """The `vocabulary` file of a SentencePiece tokenizer, whose own ids are not the model's, or of ByT5."""

    source: dict[str, int]
    target: dict[int, str]  # without the special tokens, which are never printed
    added: dict[str, int]  # matched whole, before SentencePiece sees the text
    unknown: int


class WordTables(Struct, frozen=True):
    """The `vocabulary` file of a Moses tokenizer: symbols in the order of their ids, and Moses' languages."""

    source: list[str]
    target: list[str]
    source_language: str
    target_language: str


class Graphs(Struct, frozen=True):
    encoder: File
    decoder: File
    weights: File
    programs: File | None = None  # both graphs for the fused CPU engine, in `CPU_PRECISIONS`

    def files(self) -> list[File]:
        return [file for file in structs.astuple(self) if file is not None]


class AttachedDrafter(Struct, frozen=True, kw_only=True):
    # `step` and `block` are trained here, `sibling` is a smaller checkpoint, `fairseq` is the paper's.
    kind: Literal["step", "block", "sibling", "fairseq"]
    name: str
    parameters: int
    precisions: dict[str, Graphs]
    max_source_tokens: Count | None = None  # a longer source is truncated, for the drafter only
    block_size: Count | None = None  # the size it was trained for, if it drafts a block in one pass
    mask_token: TokenId | None = None
    trained: File | None = None  # safetensors, from which training continues
    reranker: File | None = None  # a block drafter's sequential head, as NumPy arrays
    held_out_tokens_per_pass: float | None = None

    def __post_init__(self) -> None:
        if self.kind in ("block", "fairseq") and None in (self.block_size, self.mask_token):
            raise ValueError("its drafter has no block_size or mask_token")

    def files(self) -> list[File]:
        return _graph_files(self.precisions) + [file for file in (self.trained, self.reranker) if file]


class Tuning(Struct, frozen=True, kw_only=True):
    """What calibration found for one precision. Sites are matrix products, such as `decoder.3.ff.down`."""

    # The sites that FP16 could overflow, and `cache` if the KV cache could.
    fp32_sites: tuple[str, ...] = field(default=(), name="full")
    unquantised: tuple[str, ...] = ()  # sites that are too sensitive for INT8
    peaks: dict[str, float] = field(default_factory=dict)  # each site's highest input, for static INT8 scales


class Setup(Struct, frozen=True):
    """All that a measured time depends on."""

    processor: str
    threads: int
    backend: str  # `FUSED`, `ONNX_RUNTIME` or the name of a GPU backend
    precision: str
    drafter: str  # the checksum of its decoder graph, or empty

    def __str__(self) -> str:
        return f"{self.processor} ({self.backend}, {self.precision}, {self.threads} threads)"


class Costs(Struct, frozen=True):
    """The measured time of a pass, in milliseconds, by rows and by width. Both lists of sizes ascend."""

    rows: Annotated[list[Count], Meta(min_length=1)]
    widths: Annotated[list[Count], Meta(min_length=2)]
    passes: list[list[Duration]]  # [rows, widths]
    drafter: list[Duration] | None  # one run of the bundle's drafter, for each of `rows`

    def __post_init__(self) -> None:
        if [len(row) for row in self.passes] != [len(self.widths)] * len(self.rows) or (
            self.drafter is not None and len(self.drafter) != len(self.rows)
        ):
            raise ValueError("its costs are incomplete")


class Preset(Struct, frozen=True, kw_only=True):
    """Relaxed verification that kept within a quality budget."""

    beta: Count
    tau: float
    metric: str
    budget: float
    loss: float  # It was measured on samples that the search did not use.
    setup: Setup


class Calibration(Struct, frozen=True, kw_only=True):
    tunings: dict[str, Tuning] = field(default_factory=dict)  # by precision
    costs: list[tuple[Setup, Costs]] = field(default_factory=list)
    presets: dict[str, Preset] = field(default_factory=dict)

    def with_setups(self, change: Callable[[Setup], Setup]) -> "Calibration":
        """Return the same measurements, with `change` applied to the setup of each."""
        costs = [(change(setup), times) for setup, times in self.costs]
        presets = {name: structs.replace(old, setup=change(old.setup)) for name, old in self.presets.items()}
        return structs.replace(self, costs=costs, presets=presets)


class Probe(Struct, frozen=True):
    """The checkpoint's best token after each of `decoder_ids`, under no rules, with its log-probability."""

    source_ids: Annotated[list[TokenId], Meta(min_length=1)]  # For speech, they seed a pattern of features.
    decoder_ids: Annotated[list[TokenId], Meta(min_length=1)]
    best_ids: list[TokenId]
    logprobs: list[float]

    def __post_init__(self) -> None:
        if not len(self.decoder_ids) == len(self.best_ids) == len(self.logprobs):
            raise ValueError("a probe is incomplete")


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int
    origin: Origin
    model: Model
    # These four, and the prefix in `text`, belong to the task that `origin` names.
    purpose: Purpose
    rules: Rules
    search: SearchSettings
    text: Text
    speech: Speech | UnsetType = UNSET
    precisions: dict[str, Graphs]
    tasks: dict[str, Task] = field(default_factory=dict)
    base_task: Task  # what holds outside any task, and so under a caller's own prefix
    exported_rules: Rules | UnsetType = UNSET  # set only in a view of another task, which is never stored
    probes: list[Probe] = field(default_factory=list)
    drafter: AttachedDrafter | None = None
    calibration: Calibration = field(default_factory=Calibration)
    versions: dict[str, str] = field(default_factory=dict)  # the versions of the packages that exported it

    def __post_init__(self) -> None:
        if missing := _TEXT_FILES[self.text.kind] - self.text.files.keys():
            raise ValueError(f"it lists no {min(missing)} file")
        if not self.precisions or (self.drafter and self.precisions.keys() - self.drafter.precisions.keys()):
            raise ValueError("it lacks graphs")
        if self.rules.start_token is None and not self.text.starts_with_language:
            raise ValueError("it has no start_token")

    @property
    def graph_rules(self) -> Rules:
        """Return the rules that the graphs were written for."""
        return self.exported_rules or self.rules

    @property
    def all_rules(self) -> list[Rules]:
        """Return the rules of the exported task and of every named task, whichever is in view."""
        return [self.graph_rules, *(task.rules for task in self.tasks.values())]

    @property
    def highest_precision(self) -> str:
        return min(self.precisions, key=lambda name: (name != "fp32", name))

    def files(self) -> list[File]:
        drafter = self.drafter.files() if self.drafter else []
        return list(dict.fromkeys([*_graph_files(self.precisions), *self.text.files.values(), *drafter]))


def bare_code(tag: str) -> str:
    """Return `fra` for `>>fra<<`, `__fra__` or `<2fra>`, and any other spelling as it is."""
    found = _TAGGED_CODE.fullmatch(tag)
    return found[found.lastindex or 0] if found else tag


def changed_fields(struct: Struct) -> dict[str, object]:
    """Return the fields that do not have their default values."""
    values = ((spec, getattr(struct, spec.name)) for spec in structs.fields(struct))
    return {spec.name: value for spec, value in values if value != spec.default}


def _graph_files(precisions: dict[str, Graphs]) -> list[File]:
    return [file for graphs in precisions.values() for file in graphs.files()]
