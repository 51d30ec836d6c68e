import gc
import pickle
import random
import shutil
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner
from hypothesis import settings

from blockdraft.cli import main
from blockdraft.engines.gpu.cuda import Cuda
from blockdraft.errors import EngineError
from blockdraft.export import export_bundle
from blockdraft.training import TrainingOptions, train_drafter
from tests import backends
from tests.shared import SharedFolders
from tests.tiny import CORPUS, save_checkpoint
from tests.tiny_whisper import save_whisper

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in backends.repeats(items):
        item.add_marker("large")
    # Workers take whole files in this order. With short files last, neither waits long for the other.
    items.sort(key=lambda item: item.path.parent.name in ("files", "text"))
    # Without a GPU its cases are deselected, so that a skip always means that something is missing.
    try:
        Cuda()
    except EngineError:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_collection_finish():
    """The imports leave millions of lasting objects, which each full garbage collection would visit."""
    gc.freeze()


@dataclass(eq=False)
class Exported:
    """This pairs a bundle with its reference, which is the checkpoint in `transformers`."""

    checkpoint: Path | str
    bundle: Path

    def __post_init__(self):
        self._answers = {}

    @cached_property
    def model(self):
        is_speech = transformers.AutoConfig.from_pretrained(self.checkpoint).model_type == "whisper"
        loader = transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
        return loader.from_pretrained(self.checkpoint).requires_grad_(False)

    @cached_property
    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.checkpoint)

    @property
    def generator(self):
        return backends.load(self.bundle)

    def greedy(self, text, **settings):
        """Return the reference's output ids, with the final EOS. It computes each answer once."""
        inputs = self.tokenizer(text, return_tensors="pt")
        key = repr((inputs.input_ids.tolist(), sorted(settings.items())))
        if key not in self._answers:
            with torch.inference_mode():
                self._answers[key] = self.model.generate(
                    **inputs, **{"num_beams": 1, "do_sample": False} | settings
                )
        return self._answers[key][0, 1:].tolist()

    def logits(self, source_ids, decoder_ids):
        inputs = {"input_ids": torch.tensor([source_ids]), "decoder_input_ids": torch.tensor([decoder_ids])}
        return self.model(**inputs).logits[0].numpy()


@pytest.fixture(scope="module", params=backends.UNDER_TEST)
def backend(request, tmp_path_factory):
    """A module that uses this runs once on each backend, which is where `backends.load` then loads."""
    with backends.selected(request.param, tmp_path_factory.getbasetemp() / "engines"):
        yield request.param


@pytest.fixture(scope="session")
def shared(request, tmp_path_factory):
    """`shared(make, name, *key)` is a folder that `make(folder)` fills once for all of the run's workers."""
    own = tmp_path_factory.getbasetemp()
    return SharedFolders((own.parent if hasattr(request.config, "workerinput") else own) / "shared")


@pytest.fixture(scope="session")
def tiny(shared):
    """`tiny(family, **generation_settings)` is exported once for all tests. Do not change its files."""
    opened = cache(lambda folder: Exported(folder / "checkpoint", folder / "bundle"))

    def get(family, precision="fp32", **settings):
        def make(folder):
            save = save_whisper if family == "whisper" else partial(save_checkpoint, family=family)
            checkpoint = save(folder / "checkpoint", **settings)
            export_bundle(checkpoint, folder / "bundle", precision=precision)

        return opened(shared(make, family, precision, settings))

    return get


@pytest.fixture(scope="session")
def published(shared):
    """`published(hub_id, **export_options)` is exported once for all tests. Do not change its files."""

    def get(name, **options):
        folder = shared(
            lambda folder: export_bundle(name, folder / "bundle", **options), "hub", name, options
        )
        return Exported(name, folder / "bundle")

    return get


@pytest.fixture(
    scope="session", params=["tiny", pytest.param("t5-small", marks=[pytest.mark.real, pytest.mark.large])]
)
def translator(request, tiny, published):
    """This is a tiny T5, and for `make test-large` a real one."""
    if request.param == "tiny":
        return tiny("t5", max_length=14)
    return published("google-t5/t5-small", task="translation_en_to_de")


@pytest.fixture
def bundle_copy(tmp_path):
    """`bundle_copy(bundle)` is a copy that the test may change."""
    return lambda bundle: Path(shutil.copytree(bundle, tmp_path / "copy"))


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """This training text has short runs of a few words, which a drafter can learn in seconds."""
    path, rng = tmp_path_factory.mktemp("text") / "sources.txt", random.Random(0)
    words = CORPUS[0].split()[:10]
    path.write_text("".join(" ".join(rng.choices(words, k=rng.randint(2, 5))) + "\n" for _ in range(600)))
    return path


@pytest.fixture(scope="session")
def trained(shared, tiny, sources):
    """`trained(kind, own_encoder)` is a tiny T5's bundle with that drafter, and the run's outcome."""

    def get(kind, own_encoder=False, device="cpu"):
        def make(folder):
            model = tiny("t5", calm=True, max_length=14)
            options = TrainingOptions(
                kind=kind,
                own_encoder=own_encoder,
                checkpoint=str(model.checkpoint),
                epochs=4,
                width=64,
                block_size=4,
                device=device,
                threads=1,
                work_dir=folder / "work",
            )
            outcome = train_drafter(
                shutil.copytree(model.bundle, folder / "bundle"), sources, options=options
            )
            (folder / "outcome.pickle").write_bytes(pickle.dumps(outcome))

        folder = shared(make, "trained", kind, own_encoder, device)
        return folder / "bundle", pickle.loads((folder / "outcome.pickle").read_bytes())

    return get


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKDRAFT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session", autouse=True)
def one_thread_by_default():
    """Beside another worker, a second thread only spins. A test that needs more threads asks for them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("blockdraft.engines.budget.available_threads", lambda: 1)
        yield


@pytest.fixture(autouse=True)
def one_torch_thread():
    """Training sets torch's threads for the whole process, which would slow every later test."""
    torch.set_num_threads(1)


@pytest.fixture
def cli():
    def run(*arguments, stdin=None):
        return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)

    return run
