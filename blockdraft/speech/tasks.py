"""Checking a call's options for speech, and giving each of its recordings a task."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from blockdraft.errors import BlockdraftError, InputError, Message, OptionError
from blockdraft.options import TEXT_OPTIONS, Options, require_unset
from blockdraft.runtime.core import Runtime
from blockdraft.speech.audio import Audio, Recording
from blockdraft.speech.submission import SpeechSubmission
from blockdraft.speech.transcription import Transcription
from blockdraft.speech.whisper import AUTO, Whisper
from blockdraft.text.language_codes import Tag, closest
from blockdraft.text.prompt import Prompter, require_text
from blockdraft.text.tokenizer import Tokenizer


class SpeechTasks:
    def __init__(self, runtime: Runtime, tokenizer: Tokenizer, prompter: Prompter) -> None:
        self._runtime, self._tokenizer, self._prompter = runtime, tokenizer, prompter

    @cached_property
    def whisper(self) -> Whisper:
        if not (manifest := self._runtime.bundle.manifest).speech:
            raise BlockdraftError(
                f"{manifest.origin.name} reads text, not speech. Use `generate`, or transcribe with a "
                "Whisper, such as openai/whisper-small."
            )
        return Whisper(self._runtime, self._tokenizer, self._prompter, manifest.speech)

    def checked(self, options: Options | None) -> Options:
        """Complete the options, or refuse those that do not suit this model before any input is read."""
        whisper, options = self.whisper, options or Options()
        require_unset(options, TEXT_OPTIONS, "text")
        if options.translate and not whisper.speech.languages:
            raise OptionError(Message("This model knows only English. Leave out {translate}."))
        try:
            require_text(options.prompt or "", "prompt")
        except InputError as error:
            raise OptionError(str(error), "prompt") from error
        if (count := len(whisper.prompt_ids(options.prompt))) > whisper.max_context:
            reason = "{prompt} has {count} tokens, and the model has room for {room}. Shorten it."
            raise OptionError(Message(reason, count=count, room=whisper.max_context))
        seed = options.seed or 0 if options.samples else options.seed  # The same input gives the same output.
        options = replace(options, language=self._language(options.language), seed=seed)
        return self._runtime.checked(options, self._prompter.rules(options), self._runtime.bundle)

    def submission(
        self, audio: Audio | Iterable[Audio], options: Options | None, *, live: bool = False
    ) -> SpeechSubmission:
        options, whisper = self.checked(options), self.whisper
        is_one = isinstance(audio, str | bytes | os.PathLike | np.ndarray) or hasattr(audio, "read")
        tasks = (
            Transcription(whisper, Recording(cast(Audio, each)), options, live=live).run()
            for each in ([audio] if is_one or not isinstance(audio, Iterable) else audio)
        )
        return SpeechSubmission(tasks, self._runtime, self.width(options), live=live)

    def width(self, options: Options) -> int:
        """Return how many windows to decode at once. Each keeps its encoding between its requests."""
        positions = self._runtime.bundle.manifest.model.max_source_tokens
        return min(options.batch_size, options.batch_tokens // positions) or 1

    def _language(self, given: str | None) -> str:
        """Return the model's code for a code in any spelling or an English name, or else `AUTO`."""
        speech = self.whisper.speech
        codes = list(speech.languages) or ["en"]
        if (wanted := (given or speech.default_language or AUTO).strip().lower()) == AUTO:
            return AUTO if speech.languages else "en"
        wanted = {"jv": "jw"}.get(wanted, wanted)  # Whisper has a retired code for Javanese.
        found = closest(wanted, codes) or closest(Tag.of(wanted).language, codes)
        if found := found or next((code for code in codes if Tag.of(code).name.lower() == wanted), None):
            return found
        raise OptionError.unknown("language", given, codes)
