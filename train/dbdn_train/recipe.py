"""The keys of a recipe: the network, the data, the loss and the optimization."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from dbdn_cli.degradations.degradation import Codec, Kernel
from dbdn_cli.degradations.stages import Fraction, Stage
from dbdn_cli.models.dbdn.config import NetworkConfig
from dbdn_cli.models.downloads import is_url

LossName = Literal[
    "l1", "rmse", "log-mse", "luma", "chroma", "teacher", "edge", "checkerboard", "lpips", "dists"
]
PERCEPTUAL_TERMS = {"lpips", "dists"}
# These compare with the target, which a teacher can supply. The others use the ground truth.
TARGET_TERMS = {"teacher", "edge", "checkerboard", *PERCEPTUAL_TERMS}

Positive = Annotated[float, Meta(gt=0, le=1e6)]
Beta = Annotated[float, Meta(ge=0, lt=1)]
Quality = Annotated[int, Meta(ge=1, le=100)]
Count = Annotated[int, Meta(ge=1, le=10**9)]
CandidateCount = Annotated[int, Meta(ge=1, le=64)]
Size = Annotated[int, Meta(ge=1, le=4096)]


def _check_sum(name: str, probabilities: Iterable[float], is_exhaustive: bool = False) -> None:
    total = sum(probabilities)
    if total > 1 + 1e-6 or (is_exhaustive and total < 1 - 1e-6):
        expected = "1" if is_exhaustive else "at most 1"
        raise ValueError(f"the probabilities in `{name}` must sum to {expected}, not {total:g}")


class InputMix(Struct, frozen=True, forbid_unknown_fields=True):
    """The distribution of degradations from HR to LR patches. Probabilities are per patch."""

    kernels: dict[Kernel, Fraction] = msgspec.field(default_factory=lambda: {"bicubic": 1.0})
    codecs: dict[Codec, Fraction] = {}
    quality: tuple[Quality, Quality] = (30, 96)
    noise: Fraction = 0
    noise_sigma: Annotated[float, Meta(gt=0, le=255)] = 8
    gray_probability: Fraction = msgspec.field(default=0, name="grey")
    teacher_fraction: Fraction = 1

    def __post_init__(self) -> None:
        _check_sum("kernels", self.kernels.values(), is_exhaustive=True)
        _check_sum("codecs", self.codecs.values())
        if self.quality[0] > self.quality[1]:
            raise ValueError("`quality` must be [min, max]")


class Pipeline(Struct, frozen=True, forbid_unknown_fields=True):
    """Stages that degrade a patch with `probability`, instead of the InputMix."""

    stages: list[Stage]
    probability: Fraction = 1
    teacher_fraction: Fraction = 1


class Augmentation(Struct, frozen=True, forbid_unknown_fields=True):
    """Probabilities per patch."""

    channel_permutation: Fraction = 0
    saturation: Fraction = 0
    low_contrast: Fraction = 0
    chroma_blur: Fraction = 0


class SyntheticData(Struct, frozen=True, forbid_unknown_fields=True):
    """The probabilities that a patch is rendered, instead of cropped from an image."""

    text: Fraction = 0
    screentone: Fraction = 0
    dither: Fraction = 0
    weave: Fraction = 0
    gradient: Fraction = 0
    pattern: Fraction = 0
    kernels: dict[Kernel, Fraction] = msgspec.field(default_factory=lambda: {"box": 1.0})
    fonts: list[str] = []

    def __post_init__(self) -> None:
        _check_sum("kernels", self.kernels.values(), is_exhaustive=True)
        _check_sum("synthetic", self.probabilities.values())

    @property
    def probabilities(self) -> dict[str, float]:
        names = ("text", "screentone", "dither", "weave", "gradient", "pattern")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


class TeacherFile(Struct, frozen=True, forbid_unknown_fields=True):
    model: str | None = None
    size: Annotated[int, Meta(ge=1)] | None = None
    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")] | None = None

    @property
    def is_remote(self) -> bool:
        return is_url(self.model or "")


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    """Defaults are the paper's. docs/training.md explains each key."""

    network: NetworkConfig = NetworkConfig()
    added_blocks: int = 0
    inputs: InputMix = InputMix()
    degradations: list[Pipeline] = []
    augmentation: Augmentation = Augmentation()
    synthetic: SyntheticData = SyntheticData()
    teacher: TeacherFile = TeacherFile()
    steps: Count = 1_000_000
    batch_size: Size = 16
    patch_size: Size = 96
    input_patch_size: Size | None = None
    aligned_patches: bool = True
    candidate_count: CandidateCount = msgspec.field(default=1, name="detail_draws")
    blur_probability: Fraction = msgspec.field(default=0, name="softened")
    loss: LossName | Annotated[dict[LossName, Positive], Meta(min_length=1)] = "l1"
    loss_border: Annotated[int, Meta(ge=0, le=8)] = 0
    optimizer: Literal["adam", "soap"] = "adam"
    learning_rate: Positive = 1e-4
    tuning_learning_rate: Positive | None = None
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    epsilon: Positive = 1e-8
    weight_decay: Fraction = 0
    schedule: Literal["halving", "linear"] = "halving"
    warmup_steps: Annotated[int, Meta(ge=0)] = 0
    cpu_bfloat16: bool = False
    int8: bool = False

    def __post_init__(self) -> None:
        if self.int8 and not self.network.is_small_variant:
            raise ValueError('`int8` needs the network variant "small"')
        _check_sum("degradations", (pipeline.probability for pipeline in self.degradations))

    @property
    def loss_weights(self) -> dict[LossName, float]:
        return {self.loss: 1} if isinstance(self.loss, str) else self.loss

    @property
    def has_perceptual_loss(self) -> bool:
        return not PERCEPTUAL_TERMS.isdisjoint(self.loss_weights)

    def get_hr_patch_size(self, scale: int) -> int:
        return self.input_patch_size * scale if self.input_patch_size else self.patch_size

    def get_learning_rate(self, step: int, progress: float) -> float:
        """Return the scheduled value. `progress` is the completed fraction of the run."""
        warmup = min(1, (step + 1) / max(self.warmup_steps, 1))
        decay = 0.5 ** int(progress * 5) if self.schedule == "halving" else 1 - progress
        return self.learning_rate * (warmup * decay)
