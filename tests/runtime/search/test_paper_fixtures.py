"""Against outputs recorded from the SpecDec authors' code, on toy checkpoints."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.workload import shared_folder
from blockdraft import Generator, Options
from blockdraft.export import export_bundle
from tests.drafters import Recorded

FOLDER = shared_folder() / "fairseq-tiny"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="fairseq-tiny is not under $BLOCKDRAFT_DATA")


@pytest.fixture(scope="module", params=["verifier.pt", "verifier-legacy.pt"])
def generator(request, tmp_path_factory):
    bundle = export_bundle(
        FOLDER / request.param, tmp_path_factory.mktemp("paper"), drafter=FOLDER / "drafter.pt"
    )
    return Generator(bundle, threads=1)


@pytest.fixture(scope="module")
def cases():
    cases = json.loads((FOLDER / "expected.json").read_text())["cases"]
    assert len(cases) == 41
    return cases


@pytest.mark.parametrize(("beta", "tau"), [(1, 0.0), (3, 1.0), (5, 3.0)])
def test_ids_drafts_and_iterations_match_alone_and_in_batches(generator, cases, beta, tau):
    settings, alone = {"block_size": 5, "beta": beta, "tau": tau, "pretokenized": True}, []
    for case in cases:
        expected, drafter = (
            case["specdec"][f"beta{beta}_tau{tau}"],
            Recorded(generator.runtime.drafters["model"]),
        )
        [result] = generator.generate_from_ids([case["source_ids"]], Options(drafter=drafter, **settings))
        assert result.token_ids == expected["ids"]
        assert result.text == expected["text"]
        # At the limit of 200 tokens, drafts leave room for the verifier's token, and nothing is left to add.
        drafts, done = [], 0
        for draft, emitted in zip(expected["drafts"], expected["emitted"], strict=True):
            drafts.append(draft[: 199 - done] if done < 200 else None)
            done += emitted
        assert [draft for _, _, draft in drafter.drafts] == list(filter(None, drafts))
        assert result.verifier_passes == expected["iterations"] - drafts.count(None)
        alone.append((result.token_ids, result.verifier_passes))
    together = generator.generate_from_ids([case["source_ids"] for case in cases], Options(**settings))
    assert [(result.token_ids, result.verifier_passes) for result in together] == alone


@pytest.mark.parametrize("drafter", ["none", "auto"])
def test_text_matches_greedy_decoding(generator, cases, drafter):
    cases, options = (
        [case for case in cases if case["raw"]],
        Options(raw=True, drafter=drafter, pretokenized=True),
    )
    for form in ("raw", "input"):
        built = [generator.prompter.build(case[form], options).source_ids for case in cases]
        assert built == [case["source_ids"] for case in cases]
    results = generator.generate([case["raw"] for case in cases], options)
    assert [result.text for result in results] == [case["greedy"]["text"] for case in cases]


def run(folder, file, inputs, extra=()):
    model = onnx.load(folder / file.name)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {tensor.name: inputs.get(tensor.name) for tensor in session.get_inputs()}
    for tensor in session.get_inputs():
        if tensor.name.startswith("self_"):
            feed[tensor.name] = np.zeros((1, tensor.shape[1], 32, tensor.shape[3]), np.float32)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


@pytest.mark.parametrize("case", range(3))
@pytest.mark.parametrize("role", ["verifier", "drafter"])
def test_logits_match(generator, case, role):
    folder, manifest = generator.bundle.folder, generator.bundle.manifest
    graphs = (manifest if role == "verifier" else manifest.drafter).precisions["fp32"]
    with np.load(FOLDER / "logits.npz") as recorded:
        source, tokens, expected = (
            recorded[f"case{case}_{part}"] for part in ("source", f"{role}_input", f"{role}_logits")
        )
    inputs = {
        "source_ids": source[None],
        "source_lengths": np.array([len(source)]),
        "tokens": tokens[None],
        "positions": np.array([0]),
        "position_ids": np.arange(len(tokens))[None],
        "attention_mask": np.tri(len(tokens), 32, dtype=bool)[None],
        "top_k": np.zeros(1, np.int64),
        "all_logits": np.zeros(0, np.int64),
        "named_ids": np.zeros((1, len(tokens), 0), np.int64),
        "reads": np.arange(len(tokens))[None, -len(expected) :],
        "banned": np.zeros((1, len(tokens), 1), np.int64),
    }
    inputs |= run(folder, graphs.encoder, inputs)
    # The verifier's logits have no name of their own: they are what gets a spare column.
    nodes = onnx.load(folder / graphs.decoder.name, load_external_data=False).graph.node
    name = [node.input[0] for node in nodes if node.op_type == "Pad"][-1] if role == "verifier" else "logits"
    logits = run(folder, graphs.decoder, inputs, [name])[name].reshape(-1, expected.shape[1])[
        -len(expected) :
    ]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
