"""One Generator, shared by threads and by an event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockdraft import Generator, Options
from tests.drafters import Scripted
from tests.tiny import CORPUS


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("t5", max_length=14)


def ids(results):
    return [result.token_ids for result in results]


def test_eight_threads_with_a_language_each_equal_a_serial_run(tiny):
    generator = tiny("mbart50").generator
    codes = sorted(generator.bundle.manifest.text.languages.tokens)[:8]

    def translate(code):
        return ids(
            generator.generate(CORPUS, Options(source_lang="en_XX", target_lang=code, max_new_tokens=12))
        )

    serial = list(map(translate, codes))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(translate, codes)) == serial
    assert len({outputs[0][0] for outputs in serial}) == 8


def test_the_async_interface_gives_the_same_results(model):
    generator, texts = model.generator, [*CORPUS, "", "word " * 600]

    async def streamed(text):
        return "".join([chunk.text async for chunk in generator.astream(text)])

    async def everything():
        in_a_thread = asyncio.to_thread(generator.generate, texts)
        return await asyncio.gather(generator.agenerate(texts), in_a_thread, *map(streamed, CORPUS))

    expected = generator.generate(texts)
    awaited, threaded, *streams = asyncio.run(everything())
    assert ids(awaited) == ids(threaded) == ids(expected)
    assert (streams, awaited[-1].error) == ([result.text for result in expected[:5]], expected[-1].error)


def test_a_short_request_is_not_starved_and_a_cancelled_one_frees_its_rows(model):
    async def race(generator):
        with await generator.prepare(CORPUS * 200) as long:
            [short] = await generator.agenerate("The ferry")
            started = sum(bool(answer.requests[0].started_at) for answer in long.answers)
        await generator.agenerate("The ferry")
        return short, started, sum(bool(answer.requests[0].started_at) for answer in long.answers)

    short, started, in_the_end = asyncio.run(race(model.generator))
    assert short.error is None
    assert 0 < started <= in_the_end < 100


def test_a_callers_faulty_drafter_harms_no_neighbour(model):
    neighbour = model.generator.stream(CORPUS[0])
    first = next(neighbour)
    assert first.result is None
    with pytest.raises(ZeroDivisionError):
        model.generator.generate(CORPUS[1], Options(drafter=Scripted(lambda sequence: 1 / 0)))
    assert "".join(chunk.text for chunk in [first, *neighbour]) == model.generator.generate(CORPUS[0])[0].text


def test_closing_fails_pending_requests(model):
    async def wait(generator):
        with await generator.prepare(CORPUS * 200) as job:
            generator.close()
            return [chunk.result async for _, chunk in job.chunks()]

    results = asyncio.run(wait(Generator.load(model.bundle, threads=1)))
    assert (len(results), results[-1].error) == (1000, "The Generator was closed.")
