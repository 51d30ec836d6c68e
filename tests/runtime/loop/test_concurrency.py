"""One Generator, shared by threads and by an event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockdraft import Generator, Options
from tests.calls import at_pass, results_of, submitted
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
        options = Options(raw=True, source_lang="en_XX", target_lang=code, max_new_tokens=12)
        return ids(generator.generate(CORPUS, options))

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
    assert streams == [result.text for result in expected[:5]]
    assert awaited[-1].error == expected[-1].error is not None


def test_a_callers_faulty_drafter_harms_no_neighbour(model):
    generator, faulty = model.generator, Options(drafter=Scripted(lambda sequence: 1 / 0))
    with at_pass(generator, 1) as (sizes, arrived, go_on), submitted(generator, CORPUS[:1]) as neighbour:
        assert arrived.wait(60)
        with submitted(generator, CORPUS[1:2], faulty) as call:
            go_on.set()
            with pytest.raises(ZeroDivisionError):
                results_of(call)
        assert ids(results_of(neighbour)) == ids(generator.generate(CORPUS[0]))
    assert sizes[1] == 2


def test_closing_fails_pending_requests(model):
    generator = Generator.load(model.bundle, threads=1)
    with submitted(generator, CORPUS * 200) as call:
        generator.close()
        results = results_of(call)
    assert len(results) == 1000
    assert {result.error for result in results} - {None} == {"The Generator was closed."}
