"""A request to a model of speech."""

import asyncio
import time
from contextlib import AsyncExitStack, aclosing, closing
from typing import BinaryIO

import msgspec
from starlette import requests

from blockdraft.errors import InputError, SourceTooLongError
from blockdraft.results import Transcript
from blockdraft.serving.errors import ApiError
from blockdraft.serving.exchange import Exchange
from blockdraft.serving.limits import require_inputs
from blockdraft.serving.protocol import CompletionRequest
from blockdraft.serving.protocols.audio import TranscriptionAdapter
from blockdraft.serving.upload import read_upload
from blockdraft.speech.audio import RATE, Recording

_STEP = 30 * RATE  # So many samples are read between chances to cancel.


class SpeechExchange(Exchange[TranscriptionAdapter]):
    async def _read(self, http: requests.Request, adapter: TranscriptionAdapter) -> CompletionRequest:
        self._file, fields = await read_upload(http, self._service, self._held)
        return adapter.parse(fields)

    async def _complete(self, adapter: TranscriptionAdapter) -> None:
        service, model, is_streamed = self._service, adapter.model, adapter.request.stream
        options = await asyncio.to_thread(model.generator.speech.checked, adapter.options())
        self._require_no_warning(adapter, options)
        require_inputs(beams := int(options.num_beams), service.settings, "num_beams")
        with service.input_slots(beams - 1):
            duration = self._entry.audio_seconds = await _duration(
                self._file, service.settings.max_audio_seconds
            )
            self._allow(service.settings.timeout + duration, adapter)
            submission = model.generator.speech.submission(self._file, options, live=adapter.is_live)
            async with aclosing(submission.achunks()) as chunks, AsyncExitStack() as turn:
                await turn.enter_async_context(model.windows)
                queued, first = time.perf_counter() - self._arrived, None
                async for _, chunk in chunks:
                    if not chunk.tentative:  # A window is done, so another recording may have the turn.
                        await turn.aclose()
                    if first is None and (chunk.segments or chunk.tentative):
                        first = time.perf_counter() - self._arrived
                    if chunk.result:
                        transcript = self._accepted(chunk.result)
                    if is_streamed:
                        await self._begin_stream()
                        for event in adapter.events(chunk, duration):
                            await self._event(msgspec.json.encode(event))
                    if not (chunk.tentative or chunk.result or chunk.seconds == duration):
                        await turn.enter_async_context(model.windows)
        tokens = self._entry.completion_tokens = transcript.generated_tokens
        service.metrics.of(model.name).audio.inc(duration)
        if first is not None:
            passes = transcript.verifier_passes
            service.metrics.record(self._entry, tokens=tokens, passes=passes, queued=queued, first=first)
        if not is_streamed:
            return await self._respond(await asyncio.to_thread(adapter.response, transcript))
        await self._event(msgspec.json.encode(await asyncio.to_thread(adapter.last_event, transcript)))
        return await self._event(b"[DONE]", last=True)

    def _accepted(self, transcript: Transcript) -> Transcript:
        """The file has been read once already, so any other failure than these two is the server's."""
        self._note_warnings(transcript.warning_kinds)
        if transcript.error_kind == "too_long":
            raise ApiError(413, str(transcript.error), "file")
        if transcript.error:
            raise ApiError(422 if transcript.error in transcript.warnings else 500, transcript.error)
        return transcript


async def _duration(file: BinaryIO, max_seconds: int) -> float:
    """Read the whole file, so that one which is damaged or too long is refused before the model runs."""
    try:
        with closing(Recording(file, max_seconds)) as recording:
            while True:
                step = asyncio.create_task(asyncio.to_thread(recording.peek, _STEP))
                try:
                    if not (count := len(await asyncio.shield(step))):
                        break
                finally:
                    await asyncio.wait([step])  # The file cannot be closed while a thread reads it.
                recording.skip(count)
    except SourceTooLongError as error:
        raise ApiError(413, f"{error} The server's --max-audio-seconds sets the limit.", "file") from error
    except InputError as error:
        raise ApiError(400, str(error), "file") from error
    file.seek(0)
    return round(recording.position / RATE, 3)
