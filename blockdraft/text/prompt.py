"""One input, made ready for the model: prefix, languages, special tokens, length limit and rules."""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from blockdraft.bundle.manifest import NO_LANGUAGE, Manifest, Rules, Text
from blockdraft.bundle.tasks import task_view
from blockdraft.errors import InputError, Message, SourceTooLongError
from blockdraft.options import MAX_CHARACTERS, MAX_COUNT, Options
from blockdraft.runtime.core import Runtime
from blockdraft.runtime.search.rules import Guide
from blockdraft.text.documents import find_marks
from blockdraft.text.instructions import purpose_of, split_instruction
from blockdraft.text.languages import choices, language_choice, untagged, with_target_language
from blockdraft.text.notices import Notice
from blockdraft.text.targets import Targets
from blockdraft.text.tokenizer import Tokenizer

_NAMED = 12  # A warning names at most this many unknown characters.
_UNKNOWN_IN_TARGET = Notice(
    "unreadable", "The model's vocabulary lacks a character of the target, which is scored as <unk>."
)


@dataclass(frozen=True)
class Prompt:
    source_ids: list[int]
    rules: Rules  # These are the checkpoint's, with this request's lengths and language.
    warnings: list[Notice]
    text_tokens: int = 0  # The source has this many besides its instruction and special tokens.
    target_prefix: tuple[int, ...] = ()  # The output is forced to start with these ids.
    expected_spans: tuple[str, ...] = ()  # The output should repeat these placeholders and the like.
    guide: Guide | None = None


class Prompter:
    def __init__(self, runtime: Runtime, tokenizer: Tokenizer) -> None:
        self._manifest, self._tokenizer, self._sources = runtime.bundle.manifest, tokenizer, runtime.sources
        self._limit = runtime.capabilities.max_source_tokens
        self.token_limit = MAX_COUNT  # No output of one source is longer, whatever its caller allows.
        self.targets = Targets(self._manifest, tokenizer, runtime.capabilities.max_new_tokens)

    def build(self, text: str, options: Options) -> Prompt:
        require_text(text)
        manifest = task_view(self._manifest, options.task, options.prefix)
        spec, model = manifest.text, manifest.model
        source, target = language_choice(spec.languages, options)
        warnings: list[Notice] = []
        body = self._encode(text, spec, options, target, warnings)
        tokenizer = self._tokenizer.variant(pretokenized=options.pretokenized)
        if tokenizer.unknown in body and (lost := list(dict.fromkeys(tokenizer.unknowns(text)))):
            named = " ".join(map(repr, lost[:_NAMED])) + " and more" * (len(lost) > _NAMED)
            cause = f"The model's vocabulary lacks {named}, which it cannot read or write."
            warnings.append(Notice("unreadable", cause))
        before, after = (self._in_language(ids, source) for ids in (spec.before, spec.after))
        length, limit = len(before) + len(body) + len(after), self._limit
        if length > limit:
            if not options.truncate:
                owner = "this model's" if limit == model.max_source_tokens else "these engines'"
                cause = f"The source has {length} tokens, over {owner} limit of {limit}"
                raise SourceTooLongError(
                    Message("{cause}. Shorten it, or cut it with {truncate}.", cause=cause)
                )
            body = body[: limit - length]
            warnings.append(
                Notice("truncated", f"The source was truncated from {length} tokens to the limit of {limit}.")
            )
        if (highest := max(body, default=0)) >= model.source_vocabulary:
            raise InputError(
                f"The source holds a special or added token (id {highest}) that the model has no "
                "embedding for. Remove it from the text."
            )
        self._sources.require_memory(len(body))
        instruction, rest = split_instruction(text, tokenizer.added_tokens)
        text_tokens = len(body) - len(tokenizer.encode((spec.prefix + instruction).strip()))
        spans: tuple[str, ...] = ()
        if not options.protect and purpose_of(manifest, text).kind != "summarisation":
            found = (rest[mark.start : mark.end] for mark in find_marks(rest))
            spans = tuple(span for span in found if span not in tokenizer.added_tokens)
        prompt = Prompt(
            before + body + after, self.rules(options), warnings, text_tokens, expected_spans=spans
        )
        return self._with_prefix(prompt, options)

    def from_ids(self, source_ids: list[int], options: Options) -> Prompt:
        prompt = Prompt(self._sources.checked_ids(source_ids), self.rules(options), [])
        return self._with_prefix(prompt, options)

    def rules(self, options: Options) -> Rules:
        manifest = task_view(self._manifest, options.task, options.prefix)
        changes: dict[str, object] = {
            "max_new_tokens": options.max_new_tokens and min(options.max_new_tokens, self.token_limit),
            "min_new_tokens": options.min_new_tokens,
            "no_repeat_ngram": options.no_repeat_ngram_size,
            "repetition_penalty": options.repetition_penalty,
        }
        if options.bad_word:  # the checkpoint's own bans stay, such as Marian's of padding
            changes["banned_phrases"] = manifest.rules.banned_phrases + self.targets.bans(options)
        rules = replace(manifest.rules, **{key: new for key, new in changes.items() if new is not None})
        return with_target_language(rules, manifest.text.languages, options)

    def for_scoring(self, text: str, target: str, options: Options) -> Prompt:
        """The whole target is forced, with its EOS."""
        require_text(target, "target")
        prompt = self.build(text, options)
        rules, ids = self.targets.labels(target, prompt.rules, options)
        lost = [_UNKNOWN_IN_TARGET] * (self._tokenizer.target_unknown in ids)
        return Prompt(prompt.source_ids, rules, [*prompt.warnings, *lost], target_prefix=ids)

    def _with_prefix(self, prompt: Prompt, options: Options) -> Prompt:
        if not (text := str(options.target_prefix or "").strip()):  # a space belongs to the model's next word
            return prompt
        require_text(text, "target prefix")
        rules, ids = self.targets.prefix(text, prompt.rules, options)
        return dataclasses.replace(prompt, rules=rules, target_prefix=ids)

    def _encode(
        self, text: str, spec: Text, options: Options, target: str | None, warnings: list[Notice]
    ) -> list[int]:
        tokenizer, text = self._tokenizer.variant(pretokenized=options.pretokenized), spec.prefix + text
        if spec.languages is None or spec.languages.target_slot != "source":
            return tokenizer.encode(text)
        rest, target = untagged(spec.languages, text, target, options)
        if target is None:
            warning = "No {target_lang} was given, so the model picks one. {choices}"
            warnings.append(Notice("options", Message(warning, choices=choices(spec.languages))))
        if target in (None, NO_LANGUAGE):
            return tokenizer.encode(text)
        if spec.kind == "sentencepiece":  # which would cut Marian's code into pieces
            return [spec.languages.tokens[target], *tokenizer.encode(rest)]
        return tokenizer.encode(text if rest != text else f"{spec.languages.spelling(target)} {text}")

    def _in_language(self, ids: tuple[int, ...], source: str | None) -> list[int]:
        languages = self._manifest.text.languages
        if languages is None or languages.default_source is None or source is None:
            return list(ids)
        default = languages.tokens[languages.default_source]
        return [languages.tokens[source] if token == default else token for token in ids]


def require_text(text: object, what: str = "source") -> None:
    if not isinstance(text, str):
        raise InputError(f"The {what} is of type {type(text).__name__}. Give a string.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"The {what} has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}. Split it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The {what} is not valid Unicode at character {error.start + 1}. Give it as UTF-8."
        ) from error


def with_any_language(manifest: Manifest, options: Options) -> Options:
    """Choose some languages for a trial run, in which they do not matter."""
    if languages := task_view(manifest, options.task, options.prefix).text.languages:
        target = options.target_lang or languages.default_target or next(iter(languages.tokens))
        options = dataclasses.replace(
            options, source_lang=options.source_lang or languages.default_source, target_lang=target
        )
    return options
