"""What is done with one input: decide what it asks for, cut it into segments, and give each its task."""

import logging
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from blockdraft.bundle.manifest import NO_LANGUAGE, OTHER, Manifest, Purpose
from blockdraft.bundle.tasks import for_task, task_view
from blockdraft.errors import BlockdraftError, Message, OptionError
from blockdraft.options import MAX_CHARACTERS, SPEECH_OPTIONS, Options, require_unset
from blockdraft.runtime.core import Runtime
from blockdraft.text import notices
from blockdraft.text.answer import Answer
from blockdraft.text.context import Context
from blockdraft.text.decoding import Decoding, Outputs, Task, Wait, together
from blockdraft.text.directions import with_direction
from blockdraft.text.documents import CHOICE, Reader, Segment, read_choice, read_document
from blockdraft.text.instructions import named_task, purpose_of, split_instruction, split_request
from blockdraft.text.languages import language_choice, untagged
from blockdraft.text.notices import Notice
from blockdraft.text.output import Output
from blockdraft.text.prompt import Prompt, Prompter, require_text
from blockdraft.text.protection import decode_protected
from blockdraft.text.sentences import has_words, iso_639_1
from blockdraft.text.summarisation import summarise
from blockdraft.text.tokenizer import Tokenizer
from blockdraft.text.translation import translate

logger = logging.getLogger(__name__)

SegmentTask = Callable[[Context, Segment], Task[Outputs]]


class TextTasks:
    """Each method returns an `Answer` at once. A `Submission` then decodes it, however its caller waits."""

    def __init__(self, runtime: Runtime, tokenizer: Tokenizer, prompter: Prompter) -> None:
        self._runtime, self._tokenizer, self._prompter = runtime, tokenizer, prompter
        self._named_default_language = False

    def checked(self, options: Options | None) -> Options:
        """Complete the options, or refuse those that do not suit this model before any input is read."""
        if (manifest := self._runtime.bundle.manifest).speech:
            raise BlockdraftError(f"{manifest.origin.name} reads speech, not text. Use `transcribe`.")
        options = with_direction(self._runtime.bundle, options or Options())
        require_unset(options, SPEECH_OPTIONS, "speech")
        task = for_task(self._runtime.bundle, options.task, options.prefix)
        options = self._runtime.checked(options, self._prompter.rules(options), task)
        if options.pretokenized and task.manifest.model.family != "fairseq":
            raise OptionError(Message("{pretokenized} is only for fairseq checkpoints. Leave it out."))
        source, _ = language_choice(task.manifest.text.languages, options)
        if source not in (None, options.source_lang) and not self._named_default_language:
            self._named_default_language = True
            logger.warning("Taking the source language to be %s; set it with --source-lang.", source)
        return options

    def from_text(
        self,
        text: str,
        options: Options,
        on_source: Callable[[], None] = lambda: None,
        reader: Reader | None = None,
    ) -> Answer:
        """Translate, summarise or otherwise decode a text.

        `on_source` is called before a segment is tokenised, once for each of its beams or samples.
        """
        if reader is None:  # With a reader, the limit on characters holds for each segment.
            require_text(text)
            options, text = self._with_named_task(options, text)
        context, body = self._read_instruction(text, options)
        context = replace(context, is_document=bool(reader and reader.markup))
        kind, options = context.purpose.kind, context.options
        read = partial(read_document, body, protect=bool(options.protect), reader=reader)
        is_one_summary = kind == "summarisation" and not (options.split_sentences or reader)
        task: SegmentTask = translate if kind == "translation" and not options.raw else decode_protected
        document: Iterable[str | Segment] = [Segment(body) if has_words(body) else body]
        if is_one_summary:
            task = summarise
        elif options.protect or options.split_sentences or reader:
            document = read(split=context.splitter)
        elif has_words(text):
            context, document = replace(context, instruction=""), [Segment(text)]
        parts = _decodings(context, document, partial(_with_choices, task), on_source)

        segments, warnings = sum(isinstance(part, Decoding) for part in parts[0]), list[Notice]()
        if kind == "translation" and not options.split_sentences:
            sentences = sum(isinstance(piece, Segment) for piece in read(split=context.sentences))
            warnings += [notices.SEVERAL_SENTENCES] * (sentences > max(segments, 1))
        if kind == "summarisation" and options.split_sentences and segments > 1:
            warnings.append(notices.SPLIT_SUMMARY)
        return _answer(context, parts, warnings)

    def from_ids(self, source_ids: list[int], options: Options) -> Answer:
        """Decode ids as they are."""
        context, prompt = self._context(options), self._prompter.from_ids(source_ids, options)
        return _answer(context, _decodings(context, [Segment("")], lambda own, _: own.as_it_is(prompt)), [])

    def from_pair(self, pair: tuple[str, str], options: Options) -> Answer:
        """Score a target for its source."""
        context, prompt = self._context(options), self._prompter.for_scoring(*pair, options)
        return _answer(context, [[Decoding(_score(context, prompt), Segment(""))]], [])

    def _context(self, options: Options) -> Context:
        if options.samples:  # Several samples each have a score.
            seed = random.SystemRandom().getrandbits(63) if options.seed is None else options.seed
            options = replace(options, seed=seed, logprobs=options.logprobs or options.num_hypotheses > 1)
        tokenizer = self._tokenizer.variant(pretokenized=options.pretokenized)
        return Context(self._runtime, self._prompter, tokenizer, self._view(options), options, OTHER)

    def _with_named_task(self, options: Options, text: str) -> tuple[Options, str]:
        """A text that starts with the prefix of a task asks for that task, rather than for two prefixes."""
        manifest = self._view(options)
        if options.raw or not manifest.text.prefix or (named := named_task(manifest, text)) is None:
            return options, text
        return self.checked(replace(options, task=named[0], prefix=None)), named[1]

    def _read_instruction(self, text: str, options: Options) -> tuple[Context, str]:
        """Return the context that a text asks for, with no option left open, and the text to work on."""
        context = self._context(options)
        manifest = context.manifest
        instruction, body = split_instruction(text, self._tokenizer.added_tokens)
        purpose = purpose_of(manifest, text)
        is_asked = purpose != manifest.purpose
        if is_asked and not instruction:
            instruction, body = split_request(text)
        if is_asked and not instruction:  # Only the model can tell where this request ends.
            context = context.with_options(raw=True)
        purpose = self._with_languages(purpose, manifest, instruction, options)
        is_on = purpose.kind == "translation" and not context.options.raw
        left_open = {name: is_on for name in ("split_sentences", "protect") if getattr(options, name) is None}
        return replace(context.with_options(**left_open), purpose=purpose, instruction=instruction), body

    def _with_languages(
        self, purpose: Purpose, manifest: Manifest, instruction: str, options: Options
    ) -> Purpose:
        languages = manifest.text.languages
        source, target = language_choice(languages, options)
        if languages and languages.target_slot == "source":
            _, target = untagged(languages, instruction, target, options)
        if purpose.kind == "translation" and source and source == target:  # It was tuned for one language.
            purpose = OTHER
        source = source or options.source_lang or self._tokenizer.language or purpose.source_language
        target = purpose.target_language if target in (None, NO_LANGUAGE) else target
        return Purpose(purpose.kind, source and iso_639_1(source), target and iso_639_1(target))

    def _view(self, options: Options) -> Manifest:
        return task_view(self._runtime.bundle.manifest, options.task, options.prefix)


def _decodings(
    context: Context,
    document: Iterable[str | Segment],
    task: SegmentTask,
    on_source: Callable[[], None] = lambda: None,
) -> list[list[str | Decoding]]:
    """Return the parts of each sample, which is decoded from the next seed. Beams share one list of parts."""
    options, samples = context.options, [context]
    if options.seed is not None and options.samples:
        seeds = range(options.seed, options.seed + options.num_hypotheses)
        samples = [context.with_options(seed=seed % 2**64) for seed in seeds]
    last = None  # With a minimum length, this is the last of several segments, which makes it up.
    if minimum := options.min_new_tokens or 0:
        document = list(document)
        if len(segments := [piece for piece in document if isinstance(piece, Segment)]) > 1:
            last, samples = segments[-1], [own.with_options(min_new_tokens=None) for own in samples]
    parts: list[list[str | Decoding]] = [[] for _ in samples]
    for piece in _with_skeleton_joined(document):
        if isinstance(piece, str):  # The skeleton passes through, since a model would invent something.
            for own in parts:
                own.append(piece)
            continue
        if len(piece.text) > MAX_CHARACTERS:  # It is refused before the costly work on its spans.
            require_text(piece.blanked("\0", "\0").replace("\0", ""))
        for _ in range(max(int(options.num_beams), options.num_hypotheses)):
            on_source()
        for sample, own in zip(samples, parts, strict=True):
            own_task = partial(_at_least, minimum, list(own), task) if piece is last else task
            own.append(decoding := Decoding(own_task(sample, piece), piece))
        for _ in decoding.requests[1:]:  # These are its clauses, branches or parts.
            on_source()
        if samples[0].options.target_prefix:  # It starts only the first segment.
            samples = [sample.with_options(target_prefix=None) for sample in samples]
    return parts


def _with_skeleton_joined(document: Iterable[str | Segment]) -> Iterator[str | Segment]:
    """Join a run of strings, since each costs an output. The first stays apart, as it may be respaced."""
    strings: list[str] = []
    for piece in chain(document, [None]):
        if isinstance(piece, str):
            strings.append(piece)
            continue
        yield from (part for part in (*strings[:1], "".join(strings[1:]), piece) if part)
        strings.clear()


def _at_least(
    minimum: int, before: list[str | Decoding], task: SegmentTask, context: Context, last: Segment
) -> Task[Outputs]:
    """Decode the last segment again, if all segments together fall short of the caller's minimum."""
    [outputs] = yield from together([task(context, last)])  # So it is not streamed, since it may not stand.
    earlier = [part for part in before if isinstance(part, Decoding)]
    for decoding in earlier:
        while not decoding.done:
            yield Wait(decoding.waiting)

    def fewest(outputs: Outputs) -> int:
        return min((sum(len(each.token_ids) - each.uncounted for each in own) for own in outputs), default=0)

    if (missing := minimum - sum(fewest(decoding.outputs) for decoding in earlier)) <= fewest(outputs):
        return outputs
    return (yield from task(context.with_options(min_new_tokens=missing), last))


def _with_choices(task: SegmentTask, context: Context, segment: Segment) -> Task[Outputs]:
    """An ICU plural is one word to its sentence, so its branches are decoded first, each by itself."""
    if not (marks := [mark for mark in segment.marks if mark.name == CHOICE]):
        return (yield from task(context, segment))
    own = context.with_options(target_prefix=None, min_new_tokens=None, num_hypotheses=1)

    def outputs_of(piece: str | Segment) -> Task[list[Output]]:
        if isinstance(piece, str):
            return [Output.verbatim(piece, context.tokenizer)]
        return (yield from _with_choices(task, own, piece))[0]

    pieces = (read_choice(segment.part(mark.start, mark.end), context.splitter) for mark in marks)
    choices = [
        [*chain(*each)]
        for each in (yield from together(together(map(outputs_of, parts)) for parts in pieces))
    ]
    texts = {mark: "".join(each.text for each in choice) for mark, choice in zip(marks, choices, strict=True)}
    warned = Output.verbatim(
        "", context.tokenizer, *(warning for each in chain(*choices) for warning in each.warnings)
    )
    return [[warned, *outputs] for outputs in (yield from task(context, segment.respelt(texts)))]


def _score(context: Context, prompt: Prompt) -> Task[Outputs]:
    [output] = yield from context.decode(prompt)
    return [[replace(output, warnings=prompt.warnings)]]


def _answer(context: Context, samples: list[list[str | Decoding]], warnings: list[Notice]) -> Answer:
    first, *first.others = (
        Answer(
            parts, context.tokenizer, context.options, warnings, rank=rank, is_document=context.is_document
        )
        for parts in samples
        for rank in context.ranks
    )
    return first
