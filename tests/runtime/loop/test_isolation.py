"""No request fails another, and no failure or interrupt leaves the loop stuck."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

from blockdraft import BlockdraftError, Generator, Options
from blockdraft.engines.memory import total_memory
from blockdraft.errors import EngineError
from blockdraft.export import export_bundle
from blockdraft.runtime.scoring import Scorer
from tests.calls import at_pass, results_of, submitted
from tests.drafters import Scripted
from tests.servers import running
from tests.tiny import CORPUS

LONG = " ".join(CORPUS * 2)[:450]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("t5", max_length=14)


@pytest.fixture(scope="module")
def unlimited(model, tmp_path_factory):
    return export_bundle(model.checkpoint, tmp_path_factory.mktemp("big") / "bundle", max_source_tokens=10**6)


def run_script(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().splitlines()


def ids(results):
    return [result.token_ids for result in results]


@pytest.mark.every_backend
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("where", ["encode", "score"])
@pytest.mark.parametrize(("culprit", "kind"), [(0, MemoryError), (1, SystemExit), (3, KeyboardInterrupt)])
def test_a_request_that_fails_takes_no_other_with_it(model, monkeypatch, where, culprit, kind):
    generator = model.generator
    verifier = generator.runtime.loop.verifier
    expected, works = generator.generate(CORPUS), getattr(verifier, where)
    poison = generator.prompter.build(CORPUS[culprit], Options()).source_ids

    def fails(rows):
        if any(row.source.ids == poison for row in rows):
            raise kind("Unable to allocate")
        return works(rows)

    monkeypatch.setattr(verifier, where, fails)
    with (
        at_pass(generator, 2) as (_, arrived, go_on),
        submitted(generator, CORPUS[4:], streamed=True) as stream,
    ):
        assert arrived.wait(60)
        with submitted(generator, CORPUS) as call:
            go_on.set()
            results, streamed = results_of(call), results_of(stream)
    assert ids(streamed) == ids(expected[4:])
    assert "Unable to allocate" in results.pop(culprit).error
    del expected[culprit]
    assert ids(results) == ids(expected)
    assert generator.runtime.failure is None


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_failure_is_blamed_on_the_right_one_of_a_long_and_a_short_source(model, culprit):
    texts, options = [LONG, CORPUS[0]], Options(drafter="none", min_new_tokens=60, max_new_tokens=60)
    with Generator.load(model.bundle, threads=1) as generator:
        expected, verifier = generator.generate(texts, options), generator.runtime.loop.verifier
        poison, score = generator.prompter.build(texts[culprit], options).source_ids, verifier.score

        def fails(trees):
            if any(row.source.ids == poison and row.length > 5 for row in trees):
                raise MemoryError("Unable to allocate")
            return score(trees)

        verifier.score = fails
        with at_pass(generator, 1) as (_, arrived, go_on), submitted(generator, texts[:1], options) as long:
            assert arrived.wait(60)
            with submitted(generator, texts[1:], options) as short:
                go_on.set()
                results = results_of(long) + results_of(short)
    assert "Unable to allocate" in results[culprit].error
    assert results[1 - culprit].token_ids == expected[1 - culprit].token_ids


@pytest.mark.parametrize("kind", [EngineError, SystemExit])
@pytest.mark.parametrize("broken", [["score"], ["encode"], ["score", "reset"], ["remove", "reset"]], ids=str)
def test_an_engine_that_stays_broken_fails_every_request_and_is_then_left_alone(model, broken, kind):
    calls = []

    def fails(*arguments):
        calls.append(arguments)
        raise kind("an illegal memory access was encountered")

    with Generator.load(model.bundle, threads=1) as generator:
        for name in broken:
            setattr(generator.runtime.loop.verifier, name, fails)
        for attempt in (
            lambda: generator.generate(CORPUS * 4),
            lambda: list(generator.stream(LONG)),
            lambda: asyncio.run(generator.agenerate(CORPUS)),
            lambda: Scorer(generator).encode([[5]]),
        ):
            with pytest.raises(EngineError, match=r"illegal memory access.*Load the model again"):
                attempt()
        assert isinstance(generator.runtime.failure, kind)
    assert len(calls) == 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # It also hits finalisers.
def test_an_interrupt_at_any_line_of_a_call_leaves_the_next_call_working(model):
    """A tracer raises where Ctrl-C could: before each line that the caller's thread runs, in any module."""
    options, lines = Options(max_new_tokens=3), 0

    def interrupt(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        if lines == stop:
            raise KeyboardInterrupt
        return interrupt if frame.f_code.co_name not in ("__post_init__", "<genexpr>", "<listcomp>") else None

    with Generator.load(model.bundle, threads=1) as generator, ThreadPoolExecutor(1) as pool:
        expected = ids(generator.generate(CORPUS[:2], options))
        for stop in count(1):
            lines, previous = 0, sys.gettrace()
            with suppress(KeyboardInterrupt):
                sys.settrace(interrupt)
                try:
                    generator.generate(CORPUS[0], options)
                finally:
                    sys.settrace(previous)
            assert ids(pool.submit(generator.generate, CORPUS[:2], options).result(60)) == expected
            if lines < stop:
                break
    assert stop > 100


def test_no_callers_thread_steps_the_batch_and_a_drafter_cannot_deadlock_it(model):
    threads = set()
    drafter = Scripted(lambda sequence: threads.add(threading.current_thread().name) or [])
    model.generator.generate([LONG, *CORPUS], Options(drafter=drafter, block_size=1))
    assert threads == {"blockdraft-loop"}
    with pytest.raises(BlockdraftError, match="cannot call the Generator"):
        model.generator.generate("Hi", Options(drafter=Scripted(lambda _: model.generator.generate("Hi"))))


def test_a_generator_that_is_dropped_or_left_running_ends_its_thread(model):
    script = """
import sys, threading
from blockdraft import Generator, Options
Generator.load(sys.argv[1], threads=2).generate("Hi")
print(threading.active_count())
endless = Options(min_new_tokens=10**5, max_new_tokens=10**5)
stream = Generator.load(sys.argv[1], threads=2).stream("Hi", endless)
next(stream)
"""
    assert run_script(script, model.bundle) == ["1"]


@pytest.mark.parametrize(("backend", "words"), [("cpu", 400_000), ("onnxruntime", 6000)])
def test_a_real_allocation_that_fails_leaves_the_model_working(unlimited, backend, words):
    script = """
import resource, sys, psutil
from blockdraft import Generator
generator = Generator.load(sys.argv[1], backend=sys.argv[2], threads=1)
print(generator.generate_from_ids([[7, 8, 1]])[0].token_ids)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300_000_000, -1))
long, short = generator.generate_from_ids([[5, 6] * int(sys.argv[3]), [7, 8, 1]])
print(long.error, short.token_ids, generator.runtime.failure, sep="\\n")
"""
    before, error, after, failure = run_script(script, unlimited.folder, backend, words)
    assert "memory ran out" in error
    assert after == before
    assert failure == "None"


def test_export_states_the_memory_of_a_limit_and_a_source_beyond_the_machines_is_refused(
    cli, model, unlimited, tmp_path
):
    done = cli("export", model.checkpoint, "-o", tmp_path / "bundle", "--max-source-tokens=100000")
    assert "100,000 tokens needs about 0.1 GB of memory on the CPU, or 600.1 GB with" in done.stderr
    with running(unlimited.folder, backend="onnxruntime") as site:
        refusal = site.http.post("/v1/completions", json={"prompt": "a1" * 99_000})
    assert refusal.status_code == 400
    assert "GB of memory" in refusal.text


def test_a_cgroup_limits_the_memory(tmp_path):
    (group := tmp_path / "sys/fs/cgroup/pod").mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/pod/container\n")
    (group / "memory.max").write_text("5000\n")
    assert total_memory(tmp_path) == 5000


@pytest.mark.parametrize(("backend", "threads"), [("cpu", 2), ("onnxruntime", 1), ("onnxruntime", 2)])
def test_after_a_fork_it_works_or_names_the_remedy(model, backend, threads):
    script = """
import asyncio, os, sys
from blockdraft import BlockdraftError, Generator
def show():
    try:
        print(asyncio.run(generator.agenerate(["The ferry", " " * 5000]))[0].token_ids, flush=True)
    except BlockdraftError as error:
        print(error, flush=True)
generator = Generator.load(sys.argv[1], backend=sys.argv[3], threads=int(sys.argv[2]))
show()
if os.fork():
    assert os.wait()[1] == 0
else:
    show()
    generator.close()
    generator = Generator.load(sys.argv[1], backend=sys.argv[3], threads=2)
show()
"""
    before, forked, loaded_again, parent = run_script(script, model.bundle, threads, backend)
    assert before == loaded_again == parent
    assert forked == before if backend == "cpu" or threads == 1 else "Load it in the child process" in forked
