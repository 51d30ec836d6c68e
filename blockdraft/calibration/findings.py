"""What a calibration measured. `--json` writes it as it is."""

from msgspec import Struct, field

from blockdraft.bundle.manifest import Costs, Setup
from blockdraft.text.streaming import Span

MIN_SPEED_UP = 1.02  # a smaller speed-up is within the noise


class Fidelity(Struct, kw_only=True):
    """How closely one precision matches the baseline, measured on the CPU."""

    precision: str
    samples: int
    token_agreement: float  # the share of the baseline's tokens that it chooses, with teacher forcing
    same_outputs: float
    steady_samples: int
    steady_outputs: float  # share of drafted, batched outputs that equal plain decoding at batch 1
    scores: dict[str, float]
    fp32_sites: tuple[str, ...] = field(name="full")
    unquantised: tuple[str, ...]


class Trial(Struct, kw_only=True):
    """One way of decoding, at batch 1."""

    name: str
    block_size: int | None
    speed_up: float  # the speed relative to plain decoding
    tokens_per_second: float
    tokens_per_pass: float


class SampleOutput(Struct):
    source: str
    spans: list[Span]


class Drafting(Struct, kw_only=True):
    setup: Setup
    costs: Costs
    samples: int
    trials: list[Trial]  # plain, then the default, then the others
    accepted_lengths: list[int]  # how many of the default's passes accepted 0, 1, ... drafted tokens
    outputs: list[SampleOutput]

    @property
    def verdict(self) -> str:
        if (speed_up := self.trials[1].speed_up) < MIN_SPEED_UP:
            return f"Drafting does not pay on these samples ({speed_up:.2f}x). Another drafter may."
        return f"Drafting is {speed_up:.2f}x as fast as plain decoding, with exact verification."


class Relaxation(Struct, kw_only=True):
    beta: int
    tau: float
    samples: int
    speed_up: float  # the speed relative to exact verification
    loss: float


class Search(Struct, kw_only=True):
    preset: str
    precision: str
    metric: str
    budget: float
    searched: list[Relaxation]
    confirmations: list[Relaxation]  # trials on the samples that the search did not use
    chosen: Relaxation | None

    @property
    def verdict(self) -> str:
        if (chosen := self.chosen) is None:
            return f"No preset was stored: nothing was faster within a {self.metric} loss of {self.budget:g}."
        return (
            f"--preset {self.preset} is beta {chosen.beta}, tau {chosen.tau:g} in {self.precision}: "
            f"{chosen.speed_up:.2f}x exact verification, at a {self.metric} loss of {chosen.loss:.2f} "
            f"on {chosen.samples} other samples."
        )


class Findings(Struct, kw_only=True):
    model: str
    baseline: str  # the precision that the others are compared with
    has_references: bool  # Without them, scores are against the baseline's exact output
    precisions: list[Fidelity]
    drafting: list[Drafting]
    search: Search | None
    seconds: float
