"""Choose the weights that a drafter starts training from."""

from dataclasses import replace

import numpy as np
import onnx
from numpy.typing import NDArray

from blockdraft.bundle import contract
from blockdraft.bundle.folder import Bundle
from blockdraft.export.spec import Attention, FeedForward, Layer, Linear, Norm, Stack, Weight, sinusoids
from blockdraft.export.trained_drafter import Bridge, Kind, RerankerWeights, TrainedDrafter, VerifierIdentity
from blockdraft.training.corpus import Corpus
from blockdraft.training.recipe import HEAD_SIZE, Recipe

_POSITIONS = 512  # Later positions share the last vector.
_REACH = 12  # The relative position bias is constant beyond this distance.
_MIN_SHORTLIST = 16


def new_drafter(
    bundle: Bundle, corpus: Corpus, kind: Kind, block_size: int, encoder: Stack | None, recipe: Recipe
) -> TrainedDrafter:
    random, width, model = np.random.default_rng(0), recipe.width, bundle.manifest.model

    def linear(outputs: int = width, inputs: int = width, gain: float = 1.0) -> Linear:
        return Linear(random.standard_normal((outputs, inputs), np.float32) * np.float32(gain / inputs**0.5))

    def norm() -> Norm:
        return Norm(np.ones(width, np.float32), np.zeros(width, np.float32), 1e-5)

    def attention() -> Attention:
        return Attention(linear(), linear(), linear(), linear(gain=0.3), norm())

    def layer() -> Layer:
        up, down = linear(recipe.expansion * width), linear(inputs=recipe.expansion * width, gain=0.3)
        return Layer(attention(), attention(), FeedForward(up, down, norm()))

    shortlist = choose_shortlist(corpus, model.target_vocabulary, recipe)
    embedding = _narrowed(_verifier_embedding(bundle), shortlist, width)
    slopes = 2.0 ** -np.arange(width // HEAD_SIZE)  # Each head favours recent tokens to its own degree.
    states = np.concatenate(
        [example.states for example in corpus.held_out if example.states is not None], dtype=np.float32
    )
    return TrainedDrafter(
        kind=kind,
        verifier=VerifierIdentity.of(bundle.manifest),
        block_size=block_size,
        encoder=encoder,
        bridge=Bridge(
            states.mean(0),
            1 / (states.std(0) + 1e-3 * states.std()),
            linear(inputs=states.shape[1]),
            0.5 * sinusoids(model.max_source_tokens if bundle.manifest.speech else _POSITIONS, width),
            norm(),
        ),
        decoder=Stack(
            embedding=np.pad(embedding, ((0, 1), (0, 0))),
            layers=[layer() for _ in range(recipe.layers)],
            heads=width // HEAD_SIZE,
            activation="relu",
            pre_norm=True,
            positions=sinusoids(_POSITIONS, width),
            relative_bias=-np.outer(slopes, abs(np.arange(-_REACH, _REACH + 1))).astype(np.float32),
            final_norm=norm(),
        ),
        shortlist=shortlist,
        bias=np.zeros(len(embedding) + 1, np.float32),
        pointer=linear(gain=0.3),
        follow_bonus=np.ones(1, np.float32),
        reranker=_new_reranker(kind, block_size, width),
    )


def _new_reranker(kind: Kind, block_size: int, width: int) -> RerankerWeights | None:
    """Return a block drafter's reranker. Its output weights are zero, so at first it changes nothing."""
    if kind != "block" or block_size == 1:
        return None
    inputs, hidden = (contract.RERANKER_CONTEXT + 1) * width, 2 * width
    up = np.random.default_rng(1).standard_normal((hidden, inputs), np.float32) * np.float32(inputs**-0.5)
    return RerankerWeights(Linear(up), Linear(np.zeros((width, hidden), np.float32)))


def continued(drafter: TrainedDrafter, corpus: Corpus, block_size: int, recipe: Recipe) -> TrainedDrafter:
    """Return the drafter with its weights unchanged and the shortlist of this corpus."""
    shortlist = choose_shortlist(corpus, drafter.mask_token, recipe)
    reranker = drafter.reranker or _new_reranker(drafter.kind, block_size, drafter.decoder.width)
    return replace(drafter, block_size=block_size, shortlist=shortlist, reranker=reranker)


def choose_shortlist(corpus: Corpus, vocabulary: int, recipe: Recipe) -> NDArray[np.int64]:
    """Return the target tokens that cover most of the corpus, the commonest first."""
    counts = corpus.token_counts(vocabulary)
    commonest = np.argsort(-counts, kind="stable")
    size = int(np.searchsorted(counts[commonest].cumsum(), recipe.shortlist_coverage * counts.sum())) + 1
    return commonest[: min(max(size, _MIN_SHORTLIST), recipe.max_shortlist)]


def _verifier_embedding(bundle: Bundle) -> Weight:
    """Read the decoder's embedding from the bundle's weights, so that training needs no checkpoint."""
    graphs = bundle.manifest.precisions[bundle.manifest.highest_precision]
    graph = onnx.load(bundle.folder / graphs.decoder.name, load_external_data=False).graph
    name = next(
        node.input[0] for node in graph.node if node.op_type == "Gather" and node.input[1] == contract.TOKENS
    )
    table = next(tensor for tensor in graph.initializer if tensor.name == name)
    offset = next(int(entry.value) for entry in table.external_data if entry.key == "offset")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(table.data_type)
    stored = np.fromfile(bundle.verified(graphs.weights), dtype, int(np.prod(table.dims)), offset=offset)
    return np.asarray(stored.reshape(table.dims), np.float32)


def _narrowed(table: Weight, shortlist: NDArray[np.int64], width: int) -> Weight:
    """Project the table onto the directions in which the shortlist varies most, and normalise its rows."""
    mean = table[shortlist].mean(0)
    listed = table[shortlist] - mean
    directions = np.linalg.eigh(listed.T @ listed).eigenvectors[:, ::-1][:, :width]
    narrow = np.pad(table @ directions - mean @ directions, ((0, 0), (0, width - directions.shape[1])))
    # A rotation spreads the leading directions over all features, which suits norms and Adam.
    narrow = narrow @ np.linalg.qr(np.random.default_rng(0).standard_normal((width, width))).Q
    narrowed: Weight = (narrow / np.sqrt((narrow**2).mean(1, keepdims=True) + 1e-12)).astype(np.float32)
    return narrowed
