"""Prepares a trained network for inference: exact flat colors, and a checked int8 version."""

from msgspec.structs import replace

from dbdn_cli.models.dbdn.network import DBDN
from dbdn_cli.models.dbdn.serialization import get_network_tensors
from dbdn_cli.models.dbdn.weights import Tensors
from dbdn_cli.utils.progress import Reporter
from dbdn_train.config import TrainingConfig
from dbdn_train.image_cache import Images
from dbdn_train.patches import PatchDataset
from dbdn_train.quantize import quantize_network
from dbdn_train.validation import Validation

_CALIBRATION_PATCH_COUNT = 384
_MAX_CALIBRATION_LR_SIZE = 32
_MAX_LUMA_DROP_DB = 0.05
# These two apply to a loss that is a table of terms, since it optimizes more than luma PSNR.
_MAX_CHROMA_DROP_DB = 0.2
_MAX_LOSS_INCREASE = 0.02


def _check_int8(network: DBDN, quantized: DBDN, validation: Validation, reporter: Reporter) -> bool:
    with reporter.track_step("Validating int8"):
        expected, actual = validation.evaluate(network), validation.evaluate(quantized)
    luma_drop, chroma_drop = expected.psnr - actual.psnr, expected.chroma_psnr - actual.chroma_psnr
    loss_increase = (actual.loss - expected.loss) / max(expected.loss, 1e-9)
    is_accepted = luma_drop <= _MAX_LUMA_DROP_DB
    if isinstance(validation.recipe.loss, dict):
        is_accepted &= chroma_drop <= _MAX_CHROMA_DROP_DB and loss_increase <= _MAX_LOSS_INCREASE
    message = (
        f"int8 changes luma PSNR by {-luma_drop:+.2f} dB, chroma PSNR by {-chroma_drop:+.2f} dB "
        f"and the loss by {loss_increase:+.1%}"
    )
    if is_accepted:
        reporter.info(f"{message}.")
    else:
        reporter.warning(f"{message}, so this model is not quantized.")
    return is_accepted


def finalize_network(
    network: DBDN,
    config: TrainingConfig,
    training_images: Images,
    validation: Validation,
    reporter: Reporter,
) -> dict[str, Tensors]:
    """Return the tensor groups of the weights file. `network` moves to the CPU."""
    network.cpu()
    if network.config.is_small_variant:
        network.zero_flat_response()
    groups = {"network": get_network_tensors(network)}
    if config.recipe.int8:
        reporter.info("Calibrating the int8 model for CPUs.")
        lr_size = min(_MAX_CALIBRATION_LR_SIZE, config.hr_patch_size // config.scale)
        dataset = PatchDataset(
            training_images,
            replace(config.recipe, input_patch_size=lr_size),
            config.scale,
            config.request.seed,
            range(_CALIBRATION_PATCH_COUNT),
            config.files.font_paths,
        )
        quantized = quantize_network(network, dataset[0].lr, reporter)
        if _check_int8(network, quantized, validation, reporter):
            groups["int8"] = get_network_tensors(quantized)
    return groups
