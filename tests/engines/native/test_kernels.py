"""The fused engine, on every instruction set that this machine has."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from blockdraft import Generator, Options
from blockdraft.bundle.folder import checksum
from blockdraft.engines.native import _kernels
from blockdraft.engines.rows import Head, Row, Source, Tree
from blockdraft.errors import BundleError, EngineError
from blockdraft.export import export_bundle
from tests.drafters import Recorded
from tests.engines.native import comparison, speech, trials
from tests.engines.native.conftest import ODD
from tests.servers import eventually
from tests.tiny import CORPUS
from tests.tiny_fairseq import save_translator
from tests.tiny_whisper import sound

every_set = pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
every_family = pytest.mark.parametrize("family", ODD)
both_precisions = pytest.mark.parametrize("precision", ["fp32", "int8"])


@every_family
@both_precisions
@every_set
def test_random_shapes_score_as_on_onnx_runtime(odd, family, precision, instruction_set):
    scores = comparison.random_scores(trials.load(odd(family), precision, instruction_set), seeds=4)
    comparison.assert_as_on_onnx_runtime(scores, odd(family), precision, seeds=4)


@every_family
@both_precisions
@every_set
def test_a_tokens_bits_depend_on_neither_its_block_its_branch_its_batch_nor_the_threads(
    odd, family, precision, instruction_set
):
    comparison.assert_same_bits(odd(family), precision, instruction_set)


@every_set
def test_a_product_in_4_bits_is_as_near_as_they_allow(instruction_set):
    comparison.assert_nibbles_multiply(instruction_set)


@pytest.mark.skipif("amx" not in _kernels.instruction_sets(), reason="it needs a processor with AMX")
@pytest.mark.parametrize("is_rectified", [False, True])
def test_amx_gives_the_bits_of_avx512_for_any_number_of_tokens(is_rectified):
    rng = np.random.default_rng(0)
    inputs, weight = rng.standard_normal((400, 200), np.float32), rng.standard_normal((70, 200), np.float32)
    inputs = np.maximum(inputs, 0) if is_rectified else inputs

    def products(instruction_set):
        program = _kernels.Program(_kernels.Pool(2), instruction_set, bits=8)
        program.lookup(table=inputs)
        program.linear(0, weight, is_rectified=is_rectified)
        program.output(1)
        outputs = [np.zeros((1, count, 70), np.float32) for count in range(1, 401)]
        for output in outputs:
            program.encode([_kernels.Row(list(range(output.shape[1])))], {"encoder_states": output})
        return np.hstack(outputs)[0]

    np.testing.assert_array_equal(actual := products("amx"), products("avx512"))
    np.testing.assert_allclose(actual[-400:], inputs @ weight.T, atol=1)


@every_set
@pytest.mark.parametrize(("length", "size"), [(1, 8), (128, 70), (333, 21), (1500, 64)])
def test_attention_in_int8_is_near_and_depends_on_no_other_row(instruction_set, length, size):
    speech.assert_int8_attention_is_near(instruction_set, length, size)


@every_set
def test_ranges_and_the_timestamps_sum_choose_the_candidates(instruction_set):
    speech.assert_ranges_are_kept(instruction_set)


@every_set
def test_whisper_in_int8_is_near_fp32_and_the_same_in_any_block(tiny, instruction_set):
    bundle, tokens = tiny("whisper", precision="fp32,int8").bundle, list(range(40, 70))

    def scored(precision, width):
        generator = trials.load(bundle, precision, instruction_set)
        verifier, passes = generator.runtime.backend.engines["verifier"], []
        verifier.encode([row := Row(generator.speech.whisper.source(sound(2), raw=True))])
        for start in range(0, len(tokens), width):
            tree = Tree.chain(tokens[start : start + width])
            passes.append(verifier.score({row: tree}, Head(logits=True, alignment=True))[row])
            verifier.keep(row, [width - 1])
        return [np.vstack([getattr(each, name) for each in passes]) for name in ("logits", "alignment")]

    for exact, whole, stepwise in zip(scored("fp32", 30), scored("int8", 30), scored("int8", 1), strict=True):
        np.testing.assert_array_equal(whole, stepwise)
        assert np.corrcoef(exact.ravel(), whole.ravel())[0, 1] > 0.95


@pytest.mark.parametrize(("family", "size"), [("t5", 2), ("bart", 2), ("t5-1.1", 4)])
def test_weights_take_16_bits_only_if_that_is_exact(odd, family, size):
    encoder = Generator.load(odd(family), threads=1).runtime.backend.engines["verifier"].encoder
    assert encoder.weight_bytes == size * encoder.weight_count


@pytest.mark.parametrize("kind", ["step", "block", "sibling", "fairseq"])
def test_every_kind_of_drafter_drafts_as_on_onnx_runtime(tiny, trained, tmp_path, kind):
    if kind in ("step", "block"):
        bundle = trained(kind, kind == "block")[0]
    else:
        pair = (
            save_translator(tmp_path)
            if kind == "fairseq"
            else [tiny("t5", calm=True, max_length=14).checkpoint] * 2
        )
        bundle = export_bundle(pair[0], tmp_path / "bundle", drafter=pair[1]).folder
    drafts, confidences = [], []
    for backend in ("cpu", "onnxruntime"):
        generator = Generator.load(bundle, backend=backend, threads=1)
        assert generator.runtime.drafters["model"].engine.capabilities.skips_padding == (backend == "cpu")
        drafter = Recorded(generator.runtime.drafters["model"])
        generator.generate(CORPUS, Options(raw=True, drafter=drafter, block_size=4, max_new_tokens=12))
        drafts.append([draft for _, _, draft in drafter.drafts])
        confidences.append([value for own in drafter.confidences for value in own])
    assert drafts[0] == drafts[1]
    assert len(confidences[0]) > 20
    np.testing.assert_allclose(*confidences, atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('"heads":3', '"heads":4', "heads do not divide"),
        ('"strides":[280,4]', f'"strides":[{2**62},4]', "outside its file"),
        ('"strides":[280,4]', '"strides":[-280,4]', "outside its file"),
        ('"shape":[1100,70],"strides":[280,4]', '"shape":[16000000,70],"strides":[0,4]', "overlaps itself"),
    ],
)
def test_a_damaged_program_is_a_message(odd, bundle_copy, old, new, fault):
    bundle = bundle_copy(odd("t5"))
    manifest = json.loads((bundle / "manifest.json").read_text())
    path = bundle / (file := manifest["precisions"]["fp32"]["programs"])["name"]
    path.write_text(path.read_text().replace(old, new))
    file.update(xxh3=checksum(path), size=path.stat().st_size)
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(BundleError, match=rf"{fault}.*Export the bundle again"):
        Generator.load(bundle)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda call: call["blocks"][0].append(1), "wider than"),
        (lambda call: call.update(blocks=[[10**6], [1]]), "vocabulary"),
        (lambda call: call.update(blocks=[[], [1]]), "no tokens"),
        (lambda call: call.update(starts=[0, 2]), "gap"),
        (lambda call: call.update(rows=call["rows"][:1] * 2), "each of them once"),
        (lambda call: call["rows"].__setitem__(0, _kernels.Row([5])), "not encoded"),
        (lambda call: call.update(paths=[[b"\0"]]), "sees no slot"),
        (lambda call: call.update(paths=[[], [b"\3"]]), "slot outside the cache"),
        (lambda call: call.update(paths=[[b"\1", b"\1"]]), "needs a path"),
        (lambda call: call["inputs"].update(reads=np.ones((2, 1), np.int64)), "outside its block"),
        (lambda call: call["inputs"].update(banned=np.ones((2, 1, 1), np.int32)), "wrong type"),
        (lambda call: call["inputs"].update(banned=np.ndarray((2, 1), "i8", bytes(17), 1)), "misaligned"),
        (lambda call: call["outputs"].update(logits=np.zeros((2, 1, 9), np.float32)), "wrong width"),
        (lambda call: call["rows"][0].move_slots([(9, 0)]), "outside the cache"),
    ],
)
def test_a_bad_call_is_refused(odd, change, fault):
    verifier = Generator.load(odd("t5"), threads=1).runtime.backend.engines["verifier"]
    verifier.encode(rows := [Row(Source.of_ids([5])), Row(Source.of_ids([6, 7]))])
    outputs = {"best_ids": np.zeros((2, 1, 1), np.int64), "best_scores": np.zeros((2, 1, 1), np.float32)}
    call = {
        "rows": [row.cache for row in rows],
        "blocks": [[1], [2]],
        "starts": [0, 0],
        "paths": [],
        "inputs": {},
        "outputs": outputs,
    }
    verifier.decoder.program.decode(*call.values())
    with pytest.raises(ValueError, match=fault):
        change(call) or verifier.decoder.program.decode(*call.values())


@pytest.mark.parametrize("change", ["cut", "replaced", "written again", "deleted"])
@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_a_loaded_model_does_not_depend_on_its_files(
    odd, bundle_copy, monkeypatch, caplog, change, has_temporary_folder
):
    """The 4-bit drafter is packed on first use, which is here after the change."""
    options, bundle = Options(drafter="int8", block_size=4, max_new_tokens=9), bundle_copy(odd("t5"))
    [expected] = Generator.load(odd("t5")).generate(CORPUS[0], options)
    if not has_temporary_folder:
        monkeypatch.setattr("tempfile.tempdir", str(bundle / "missing"))
    generator = Generator.load(bundle)
    for path in bundle.glob("weights*"):
        content = path.read_bytes()
        changed = {"cut": b"", "replaced": content[::-1], "written again": content}
        path.write_bytes(changed[change]) if change in changed else path.unlink()
    [result] = generator.generate(CORPUS[0], options)
    assert result.token_ids == expected.token_ids
    assert any(result.drafted)
    assert ("has changed on disk" in caplog.text) == (change in ("cut", "replaced"))


def test_an_instruction_set_that_is_missing_is_named(odd):
    with pytest.raises(EngineError, match=r"BLOCKDRAFT_ISA is 'sse9'.*portable"):
        trials.load(odd("t5"), "fp32", "sse9")


def test_callers_share_the_pool_whose_threads_sleep_when_idle_and_end_with_it(odd):
    def threads():
        return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}

    before, generator = threads(), Generator.load(odd("t5"), threads=3)
    workers = threads().keys() - before.keys()
    assert len(workers) == 3  # The loop's thread is the third that computes.
    expected = trials.random_passes(generator.runtime.loop.verifier, 1)[-1].logits
    with ThreadPoolExecutor(3) as pool:
        for scores in pool.map(lambda _: trials.random_passes(generator.runtime.loop.verifier, 1), range(9)):
            np.testing.assert_array_equal(scores[-1].logits, expected)
    time.sleep(0.1)
    used = [threads()[worker] for worker in workers]
    time.sleep(0.2)
    assert [threads()[worker] for worker in workers] == used
    generator.close()
    eventually(lambda: not workers & threads().keys())


def test_the_gil_is_released(odd):
    verifier, interval = (
        Generator.load(odd("t5"), threads=1).runtime.backend.engines["verifier"],
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(100)  # so only a call that releases it lets the other thread run
    try:
        with ThreadPoolExecutor(1) as pool:
            row = verifier.encoder.new_cache([5] * 4000)
            states = {"encoder_states": np.zeros((1, 4000, 70), np.float32)}
            encoding = pool.submit(verifier.encoder.program.encode, [row], states)
            time.sleep(0.001)
            assert encoding.running()
    finally:
        sys.setswitchinterval(interval)
