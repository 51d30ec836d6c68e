"""The schema of `manifest.json`. A new field needs a default, so that stored bundles keep opening."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

FORMAT_VERSION = 1

TokenId = Annotated[int, Meta(ge=0)]
Count = Annotated[int, Meta(ge=1)]


class File(Struct, frozen=True):
    name: Annotated[str, Meta(pattern=r"^\w[\w.-]*$")]  # never a path: nothing outside the bundle is touched
    size: int
    xxh3: str


class Origin(Struct, frozen=True):
    """Where the checkpoint came from: a Hub id, or a folder relative to the bundle."""

    name: str
    revision: str | None = None
    folder: str | None = None
    task: str | None = None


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
    candidates: Count  # best tokens that the decoder graph returns for each position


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


class Languages(Struct, frozen=True):
    tokens: dict[str, TokenId]
    # Where the target language goes: the first output token, the decoder's start, or the source's front.
    target_slot: Literal["forced_bos", "start_token", "source"]
    default_source: str | None = None  # its token stands in `Text.before` or `Text.after`
    default_target: str | None = None


class Text(Struct, frozen=True, kw_only=True):
    """How text becomes ids and back."""

    kind: Literal["tokenizers", "sentencepiece"]
    files: dict[str, File]
    prefix: str = ""
    before: tuple[TokenId, ...] = ()  # special tokens around every source
    after: tuple[TokenId, ...] = ()
    clean_up_spaces: bool = False
    languages: Languages | None = None

    @property
    def starts_with_language(self) -> bool:
        return self.languages is not None and self.languages.target_slot == "start_token"


class PieceTables(Struct, frozen=True):
    """The `vocabulary` file of a SentencePiece tokenizer, whose own ids are not the model's."""

    source: dict[str, int]
    target: dict[int, str]  # without the special tokens, which are never printed
    added: dict[str, int]  # matched whole, before SentencePiece sees the text
    unknown: int


class Graphs(Struct, frozen=True):
    encoder: File
    decoder: File
    weights: File


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int
    origin: Origin
    model: Model
    rules: Rules
    text: Text
    precisions: dict[str, Graphs]
    versions: dict[str, str] = field(default_factory=dict)  # of the packages that exported it

    def __post_init__(self) -> None:
        needed = {"tokenizer"} if self.text.kind == "tokenizers" else {"source", "target", "vocabulary"}
        if missing := needed - self.text.files.keys():
            raise ValueError(f"it lists no {min(missing)} file")
        if self.rules.start_token is None and not self.text.starts_with_language:
            raise ValueError("it has no start_token")

    def files(self) -> list[File]:
        graphs = [file for it in self.precisions.values() for file in (it.encoder, it.decoder, it.weights)]
        return [*graphs, *self.text.files.values()]
