"""A graph that departs from the contract is refused at load."""

import onnx
import pytest
from msgspec import structs

from blockdraft import Generator, checkpoints
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.staging import staged
from blockdraft.errors import BundleError


def add_input(graph):
    graph.input.append(onnx.helper.make_tensor_value_info("surprise", onnx.TensorProto.INT64, ["batch"]))


def freeze_lengths(graph):
    graph.input.remove(next(value for value in graph.input if value.name == "source_lengths"))
    graph.initializer.append(onnx.helper.make_tensor("source_lengths", onnx.TensorProto.INT64, [1], [9]))


def drop_ids(graph):
    graph.output.remove(next(value for value in graph.output if value.name == "best_ids"))


@pytest.mark.parametrize("role", ["verifier", "drafter"])
@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("encoder", add_input, "has the unknown input 'surprise'"),
        ("decoder", add_input, "has the unknown input 'surprise'"),
        ("decoder", freeze_lengths, "lacks the input 'source_lengths'"),
        ("decoder", drop_ids, "lacks the output 'best_ids'"),
    ],
)
def test_an_unknown_or_missing_tensor_is_named(trained, bundle_copy, role, part, change, message):
    bundle = Bundle.open(bundle_copy(trained("step")[0]))
    precisions = (bundle.manifest if role == "verifier" else bundle.manifest.drafter).precisions
    model = onnx.load(bundle.folder / getattr(precisions["fp32"], part).name, load_external_data=False)
    change(model.graph)
    with staged(bundle.folder) as staging:
        file = staging.write(f"{part}.onnx", model.SerializeToString())
        precisions["fp32"] = structs.replace(precisions["fp32"], **{part: file})
        staging.publish(bundle.manifest)
    with pytest.raises(BundleError, match=f"format 3: the {role}'s {part} {message}. Export it again"):
        Generator.load(bundle.folder, backend="onnxruntime")


def test_a_first_use_export_is_not_shared_between_formats(tiny, monkeypatch):
    asked = []

    def export(request):
        asked.append(request["destination"])
        raise BundleError("Not exported.")

    monkeypatch.setattr(checkpoints, "_export_in_child", export)
    for version in (2, 2, 3):
        monkeypatch.setattr(checkpoints, "FORMAT_VERSION", version)
        with pytest.raises(BundleError, match="Not exported"):
            Generator.load(tiny("t5").checkpoint)
    assert asked[0] == asked[1] != asked[2]


@pytest.mark.skipif("sys.platform != 'linux'")
def test_the_cache_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("BLOCKDRAFT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert checkpoints.cache_folder() == tmp_path / ".cache" / "blockdraft"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert checkpoints.cache_folder() == tmp_path / "other" / "blockdraft"
