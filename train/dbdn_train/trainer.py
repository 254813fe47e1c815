"""One optimization step: mixed precision, data parallelism and the optimizer."""

import time

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from dbdn_cli.images.pixels import Pixels
from dbdn_cli.models.dbdn.network import DBDN
from dbdn_train.config import TrainingConfig
from dbdn_train.distributed import DistributedContext
from dbdn_train.losses import Loss
from dbdn_train.patches import Batch
from dbdn_train.recipe import Recipe


def convert_to_batch(images: Pixels | Tensor, device: torch.device) -> Tensor:
    """Convert uint8 (N, H, W, 3) to float (N, 3, H, W) in [0, 1]."""
    # On MPS, an asynchronous copy can read the source after it is freed.
    tensor = torch.as_tensor(images).to(device, non_blocking=device.type == "cuda")
    return tensor.permute(0, 3, 1, 2) / 255


def count_parameters(config: TrainingConfig) -> int:
    with torch.device("meta"):
        return sum(p.numel() for p in DBDN(config.recipe.network, config.scale).parameters())


def _select_autocast_dtype(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    if device.type == "cpu" and recipe.cpu_bfloat16:
        features = torch.cpu.get_capabilities()
        return torch.bfloat16 if features.get("avx512_bf16") or features.get("bf16") else None
    return None


def _view_as_matrix(tensor: Tensor) -> Tensor:
    """Return a 2-D view of a channels-last convolution weight, and a bias unchanged."""
    return tensor.permute(0, 2, 3, 1).flatten(1) if tensor.dim() == 4 else tensor


def _create_optimizer(tensors: list[Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "adam":
        return torch.optim.Adam(tensors, betas=recipe.betas, eps=recipe.epsilon, fused=True)
    from pytorch_optimizer import SOAP

    return SOAP(
        tensors, betas=recipe.betas, eps=recipe.epsilon, weight_decay=0, precondition_frequency=40
    )


class Trainer:
    def __init__(
        self, network: DBDN, loss: Loss, config: TrainingConfig, context: DistributedContext
    ) -> None:
        self.network, self.loss, self.context = network, loss, context
        self.recipe = recipe = config.recipe
        self.seed = config.request.seed
        network.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.ddp_model = DistributedDataParallel(network) if context.world_size > 1 else network
        # The optimizer updates 2-D views of the weights, which SOAP preconditions better than 4-D.
        self.views = {p: _view_as_matrix(p.detach()) for p in network.parameters()}
        self.optimizer = _create_optimizer(list(self.views.values()), recipe)
        self.autocast_dtype = _select_autocast_dtype(recipe, context.device)
        self.scaler = torch.amp.GradScaler(enabled=self.autocast_dtype == torch.float16)
        torch.backends.cudnn.benchmark = True

    def forward_backward(self, batch: Batch, step: int) -> float:
        """Compute the gradients for `batch`, and return the loss."""
        device, dtype = self.context.device, self.autocast_dtype
        lr, hr = convert_to_batch(batch.lr, device), convert_to_batch(batch.hr, device)
        target = self.loss.compute_target(lr, hr, torch.as_tensor(batch.teacher_fractions))
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            prediction = self.ddp_model(lr)
        # The index after the last patch's gives every process the same values.
        rng = np.random.default_rng([self.seed, step, self.recipe.batch_size])
        loss = self.loss(prediction, hr, target, rng)
        torch.autograd.backward(self.scaler.scale(loss))
        return loss.item()

    def update_weights(self, learning_rate: float) -> None:
        for parameter, view in self.views.items():
            assert parameter.grad is not None
            view.grad, parameter.grad = _view_as_matrix(parameter.grad), None
            if self.recipe.weight_decay and view.dim() > 1:
                view.mul_(1 - learning_rate * self.recipe.weight_decay)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.scaler.step(self.optimizer)
        self.scaler.update()


def measure_step_seconds(config: TrainingConfig, context: DistributedContext, loss: Loss) -> float:
    """Time a step on noise. For a large network on a CPU, extrapolate from one patch."""
    patch_count = len(context.get_sample_indices(config.recipe.batch_size))
    is_large = count_parameters(config) > 2e6 or config.recipe.has_perceptual_loss
    is_slow = context.device.type == "cpu" and is_large
    shape = (1 if is_slow else patch_count, config.hr_patch_size, config.hr_patch_size, 3)
    hr = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    batch = Batch(hr[:, :: config.scale, :: config.scale].copy(), hr, np.ones(len(hr)))
    network = DBDN(config.recipe.network, config.scale)
    trainer = Trainer(network, loss, config, DistributedContext(context.device))
    durations = []
    for _ in range(4):  # the first steps include one-time setup
        start = time.perf_counter()
        trainer.forward_backward(batch, 0)
        middle = time.perf_counter()
        trainer.update_weights(0)
        durations.append((middle - start) * patch_count / len(hr) + time.perf_counter() - middle)
        if len(durations) > 1 and time.perf_counter() - start > 0.5:
            break
    return min(durations)
