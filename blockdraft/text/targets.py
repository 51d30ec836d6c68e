"""Text on the output's side as ids: a prefix to force, a target to score, and words to ban."""

import math
from functools import lru_cache, partial

from msgspec.structs import replace

from blockdraft.bundle.manifest import Manifest, Rules
from blockdraft.errors import InputError, Message, OptionError
from blockdraft.options import Options
from blockdraft.text.languages import language_choice
from blockdraft.text.tokenizer import Tokenizer

Ids = tuple[int, ...]

_MAX_TOKENS = 1024  # This bounds a target if the model has no position table and no higher limit.


class Targets:
    def __init__(self, manifest: Manifest, tokenizer: Tokenizer, max_new_tokens: int) -> None:
        """`max_new_tokens` is what the engine has room for."""
        self._manifest, self._tokenizer, model = manifest, tokenizer, manifest.model
        highest = max(
            _MAX_TOKENS, model.max_source_tokens, *(rules.max_new_tokens for rules in manifest.all_rules)
        )
        self._limit = min(max_new_tokens, model.decoder_positions or highest)
        self._max_new_tokens = max_new_tokens
        # A call's inputs mostly share their prefix and their bans, which are then tokenised once.
        self._encode = lru_cache(1)(partial(_encode, tokenizer))
        self._bans = lru_cache(1)(partial(_banned_phrases, tokenizer))

    def encode(self, text: str, rules: Rules, options: Options) -> Ids:
        """Return the ids as the model would write them, without the final EOS."""
        opening = () if self._manifest.text.languages else self._manifest.text.before
        opening = opening if rules.forced_bos is None else (rules.forced_bos,)
        return opening + self._encode(text, options.pretokenized)

    def whole(self, text: str, rules: Rules, options: Options) -> tuple[Rules, Ids]:
        ids = self._checked(self.encode(text, rules, options) + rules.eos_tokens[:1], self._limit)
        return replace(rules, max_new_tokens=max(len(ids), 1), repetition_penalty=1.0), ids

    def labels(self, text: str, rules: Rules, options: Options) -> tuple[Rules, Ids]:
        """Return the ids that the tokenizer makes of a target, which may differ from what the model writes.

        It puts the same special tokens around a target as around a source, with the target's language.
        """
        spec, languages = self._manifest.text, self._manifest.text.languages
        codes, (_, target) = languages.tokens if languages else {}, language_choice(languages, options)
        if target not in codes or not set(spec.after[-1:]).intersection(codes.values()):
            return self.whole(text, rules, options)
        ending = (*spec.after[:-1], code := codes[target])  # The code then ends the output.
        ids = self._checked(spec.before + self._encode(text, options.pretokenized) + ending, self._limit)
        ended = replace(rules, eos_tokens=(code,), forced_bos=None, forced_eos=None)
        return replace(ended, max_new_tokens=len(ids), repetition_penalty=1.0), ids

    def prefix(self, text: str, rules: Rules, options: Options) -> tuple[Rules, Ids]:
        """As in `transformers`, the caller's lengths count what follows it, and the checkpoint's all."""
        ids, room = self.encode(text, rules, options), min(rules.max_new_tokens, self._limit) - 1
        if options.max_new_tokens is not None:
            following = rules.max_new_tokens
            rules = replace(rules, max_new_tokens=len(ids) + following)
            room = self._limit - 1
            # The end of the position table cuts an output short, but it must never outgrow the cache.
            if self._max_new_tokens < (self._manifest.model.decoder_positions or math.inf):
                room = min(room, self._max_new_tokens - following)
        if options.min_new_tokens is not None:
            rules = replace(rules, min_new_tokens=len(ids) + options.min_new_tokens)
        if self._tokenizer.target_unknown in self._checked(ids, room):
            raise InputError(
                Message("{target_prefix} holds a character that the model cannot write. End it sooner.")
            )
        return rules, ids

    def bans(self, options: Options) -> tuple[Ids, ...]:
        phrases = self._bans(options.bad_word, options.pretokenized) if options.bad_word else ()
        return tuple(ids for ids in phrases if max(ids) < self._manifest.model.target_vocabulary)

    def _checked(self, ids: Ids, room: int) -> Ids:
        if len(ids) > room:
            raise InputError(
                f"The target has {len(ids)} tokens, and the output has room for {room}. Shorten it."
            )
        if (highest := max(ids, default=0)) >= self._manifest.model.target_vocabulary:
            raise InputError(
                f"The target holds a token (id {highest}) that the model cannot write. Remove it."
            )
        return ids


def _encode(tokenizer: Tokenizer, text: str, pretokenized: bool) -> Ids:
    return tuple(tokenizer.variant(pretokenized=pretokenized).encode_target(text))


def _banned_phrases(tokenizer: Tokenizer, words: tuple[str, ...], pretokenized: bool) -> tuple[Ids, ...]:
    """Return each word as it is tokenised at the start of a text, and after a space."""
    phrases: list[Ids] = []
    for word in map(str.strip, words):
        if word == "<unk>" and tokenizer.target_unknown is not None:
            phrases.append((tokenizer.target_unknown,))
            continue
        spellings = [_encode(tokenizer, space + word, pretokenized) for space in ("", " ")]
        if not spellings[0] or tokenizer.target_unknown in spellings[0]:
            reason = "The model cannot write {word!r}, so it needs no ban. Leave it out of {bad_word}."
            raise OptionError(Message(reason, word=word))
        phrases += spellings
    return tuple(dict.fromkeys(phrases))
