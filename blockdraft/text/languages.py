"""Which languages a call asks for, and where their tokens go."""

import re

from msgspec.structs import replace

from blockdraft.bundle.manifest import NO_LANGUAGE, Languages, Rules, bare_code
from blockdraft.errors import InputError, Message, OptionError
from blockdraft.options import Options
from blockdraft.text.language_codes import closest

_MARIAN_CODE = re.compile(r">>.{0,40}?<<")


def language_choice(languages: Languages | None, options: Options) -> tuple[str | None, str | None]:
    """Return the source and target codes, or the checkpoint's defaults. The target may be `NO_LANGUAGE`."""
    source, target = options.source_lang, options.target_lang
    if (options.split_sentences or not options.raw) and (
        languages is None or languages.default_source is None
    ):
        source = None  # Then it only chooses the rules for sentences, and the checks.
    if languages is None:
        if source is not None or target not in (None, NO_LANGUAGE):
            reason = Message("This model has no language codes. Leave out {source_lang} and {target_lang}.")
            raise OptionError(reason, "target_lang" if source is None else "source_lang")
        return None, None
    if source is not None and languages.default_source is None:
        raise OptionError(Message("This model has no codes for source languages. Leave out {source_lang}."))
    if target is None and languages.default_target is None and languages.target_slot != "source":
        reason = Message(
            "This model needs {target_lang}. {choices} If it was fine-tuned to need no code, give none.",
            choices=choices(languages),
        )
        raise OptionError(reason)
    target = target if target == NO_LANGUAGE else _known(languages, "target_lang", target)
    return _known(
        languages, "source_lang", source
    ) or languages.default_source, target or languages.default_target


def with_target_language(rules: Rules, languages: Languages | None, options: Options) -> Rules:
    _, target = language_choice(languages, options)
    if languages is None or target is None or languages.target_slot == "source":
        return rules
    if target != NO_LANGUAGE:
        return replace(rules, **{languages.target_slot: languages.tokens[target]})
    if rules.start_token is None or rules.start_token in languages.tokens.values():
        reason = "This model's decoder starts with a language, so {target_lang} cannot be none. {choices}"
        raise OptionError(Message(reason, choices=choices(languages)))
    return replace(rules, forced_bos=None) if rules.forced_bos in languages.tokens.values() else rules


def untagged(languages: Languages, text: str, target: str | None, options: Options) -> tuple[str, str | None]:
    """Strip the code that a source may start with, and return the rest and the target language."""
    found = _MARIAN_CODE.match(text)
    tags = (tag for tag in (languages.spellings or {}).values() if text.startswith(tag))
    if (written := found[0] if found else max(tags, key=len, default=None)) is None:
        return text, target
    if (code := bare_code(written)) not in languages.tokens:
        raise InputError(f"This model has no language {written}. {choices(languages)}")
    if options.target_lang is not None and target not in (NO_LANGUAGE, code):
        if code == written:  # an added token of no known spelling may be a word
            return text, target
        reason = "The source asks for {written} and {target_lang} for {target}. Drop one."
        raise InputError(Message(reason, written=written, target=target))
    return text[len(written) :], code


def choices(languages: Languages) -> str:
    return f"Choose from: {', '.join(sorted(languages.tokens))}."


def _known(languages: Languages, field: str, code: str | None) -> str | None:
    if code is None or code in languages.tokens:
        return code
    bare = bare_code(code)
    if (found := closest(bare, languages.tokens)) is None:
        raise OptionError.unknown(field, code, sorted(languages.tokens))
    return found
