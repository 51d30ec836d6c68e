"""One input, made ready for the model: prefix, languages, special tokens, length limit and rules."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from blockdraft.bundle.manifest import NO_LANGUAGE, Manifest, Rules, Text
from blockdraft.bundle.tasks import task_view
from blockdraft.engines.limits import Limits
from blockdraft.engines.memory import source_bytes, total_memory
from blockdraft.errors import InputError, Message
from blockdraft.options import MAX_CHARACTERS, Options
from blockdraft.text.checks import expected_spans, is_translator
from blockdraft.text.languages import choices, language_choice, untagged, with_target_language
from blockdraft.text.sentences import split_instruction
from blockdraft.text.stand_ins import Masked
from blockdraft.text.targets import Targets
from blockdraft.text.tokenizer import Tokenizer

Guide = Callable[[list[int]], list[tuple[int, float]]]  # from the tokens so far to biases for the next

_NAMED = 12  # unknown characters, in a warning
_UNKNOWN_IN_TARGET = "The model's vocabulary lacks a character of the target, which is scored as <unk>."
_MAX_MEMORY_SHARE = 0.75  # for one source


@dataclass(frozen=True)
class Prompt:
    source_ids: list[int]
    rules: Rules  # the checkpoint's, with this request's lengths and language
    warnings: list[str | Message]
    translated_tokens: int = 0  # the source's, without instruction or special tokens, if the model translates
    target_prefix: tuple[int, ...] = ()  # the ids that the output is forced to start with
    expected_spans: tuple[str, ...] = ()  # placeholders and the like, which the output should repeat
    masked: Masked | None = None  # if the source holds stand-ins for protected spans
    guide: Guide | None = None


class Prompter:
    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer,
        limits: Limits | None = None,
        *,
        is_fused: bool = False,
    ) -> None:
        model, self._is_fused = manifest.model, is_fused
        self._limit = limits.max_source_tokens if limits else model.max_source_tokens
        self._memory = math.inf if limits else total_memory()
        self._manifest = manifest
        self._tokenizer, self.targets = tokenizer, Targets(manifest, tokenizer, limits)

    def build(self, text: str, options: Options) -> Prompt:
        require_text(text)
        manifest = task_view(self._manifest, options.task, options.prefix)
        spec, model = manifest.text, manifest.model
        source, target = language_choice(spec.languages, options)
        warnings: list[str | Message] = []
        body = self._encode(text, spec, options, target, warnings)
        tokenizer = self._tokenizer.variant(pretokenized=options.pretokenized)
        if tokenizer.unknown in body and (lost := list(dict.fromkeys(tokenizer.unknowns(text)))):
            named = " ".join(map(repr, lost[:_NAMED])) + " and more" * (len(lost) > _NAMED)
            warnings.append(f"The model's vocabulary lacks {named}, which it cannot read or write.")
        before, after = (self._in_language(ids, source) for ids in (spec.before, spec.after))
        length, limit = len(before) + len(body) + len(after), self._limit
        if length > limit:
            if not options.truncate:
                owner = "this model's" if limit == model.max_source_tokens else "these engines'"
                cause = f"The source has {length} tokens, over {owner} limit of {limit}"
                raise InputError(Message("{cause}. Shorten it, or cut it with {truncate}.", cause=cause))
            body = body[: limit - length]
            warnings.append(f"The source was truncated from {length} tokens to the limit of {limit}.")
        if (highest := max(body, default=0)) >= model.source_vocabulary:
            raise InputError(
                f"The source holds a special or added token (id {highest}) that the model has no "
                "embedding for. Remove it from the text."
            )
        self._require_memory(len(body))
        (instruction, rest), translated = split_instruction(text, tokenizer.added_tokens), 0
        if is_translator(manifest, text):
            translated = len(body) - len(tokenizer.encode((spec.prefix + instruction).strip()))
        spans = () if options.protect else expected_spans(manifest, rest, tokenizer.added_tokens)
        prompt = Prompt(
            before + body + after, self.rules(options), warnings, translated, expected_spans=spans
        )
        return self._with_prefix(prompt, options)

    def from_ids(self, source_ids: list[int], options: Options) -> Prompt:
        return self._with_prefix(Prompt(self.checked_ids(source_ids), self.rules(options), []), options)

    def rules(self, options: Options) -> Rules:
        manifest = task_view(self._manifest, options.task, options.prefix)
        changes: dict[str, object] = {
            "max_new_tokens": options.max_new_tokens,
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
        rules, ids = self.targets.whole(target, prompt.rules, options)
        lost = [_UNKNOWN_IN_TARGET] * (self._tokenizer.target_unknown in ids)
        return Prompt(prompt.source_ids, rules, [*prompt.warnings, *lost], target_prefix=ids)

    def checked_ids(self, source_ids: list[int]) -> list[int]:
        """Without the padding on either side, which the model would take for text."""
        model, ids = self._manifest.model, [int(token) for token in source_ids]
        real = [index for index, token in enumerate(ids) if token != self._tokenizer.pad]
        ids = ids[real[0] : real[-1] + 1] if real else []
        if not 0 < len(ids) <= self._limit:
            raise InputError(f"The source has {len(ids)} ids, padding aside. Give 1 to {self._limit}.")
        if min(ids) < 0 or max(ids) >= model.source_vocabulary:
            raise InputError(
                f"The source has an unknown id. Give ids from 0 to {model.source_vocabulary - 1}."
            )
        self._require_memory(len(ids))
        return ids

    def _with_prefix(self, prompt: Prompt, options: Options) -> Prompt:
        if not (text := str(options.target_prefix or "").strip()):  # a space belongs to the model's next word
            return prompt
        require_text(text, "target prefix")
        rules, ids = self.targets.prefix(text, prompt.rules, options)
        return dataclasses.replace(prompt, rules=rules, target_prefix=ids)

    def _require_memory(self, tokens: int) -> None:
        """A system that overcommits memory would kill the process rather than fail the allocation."""
        needed = source_bytes(self._manifest, tokens, is_fused=self._is_fused)
        if needed > _MAX_MEMORY_SHARE * self._memory:
            raise InputError(
                f"A source of {tokens:,} tokens needs about {needed / 1e9:,.1f} GB of memory, too much of "
                f"the {self._memory / 1e9:,.1f} GB here. Split it."
            )

    def _encode(
        self, text: str, spec: Text, options: Options, target: str | None, warnings: list[str | Message]
    ) -> list[int]:
        tokenizer, text = self._tokenizer.variant(pretokenized=options.pretokenized), spec.prefix + text
        if spec.languages is None or spec.languages.target_slot != "source":
            return tokenizer.encode(text)
        rest, target = untagged(spec.languages, text, target, options)
        if target is None:
            warning = "No {target_lang} was given, so the model picks one. {choices}"
            warnings.append(Message(warning, choices=choices(spec.languages)))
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
    """For trial runs, in which the language does not matter."""
    if languages := task_view(manifest, options.task, options.prefix).text.languages:
        target = options.target_lang or languages.default_target or next(iter(languages.tokens))
        options = dataclasses.replace(
            options, source_lang=options.source_lang or languages.default_source, target_lang=target
        )
    return options
