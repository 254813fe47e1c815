import csv
import subprocess
import sys
from pathlib import Path

import torch
from helpers import compute_max_difference
from spandrel.architectures.Compact import Compact

from dbdn_cli.models.dbdn.weights import open_weights

TINY = """
base = "quick"
input_patch_size = 12
batch_size = 4
warmup_steps = 5
cpu_bfloat16 = false
{}
[network]
features = 8
growth = 8
blocks = 2
layers = 1
"""
TRAIN = ["train", "--recipe", "tiny.toml", "--data", "images", "--device", "cpu", "--threads", "1"]


def load_weights(run):
    return open_weights(Path(run, "model.safetensors")).load_tensors("network")


def compute_distance(a, b):
    return max(compute_max_difference(a[name], b[name]) for name in a)


def read_log(run):
    with Path(run, "log.csv").open() as file:
        return list(csv.DictReader(file))


def run_two_processes(*arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *arguments], check=True, timeout=300)


def save_teacher(name, scale=2, seed=0, channels=3, offset=None):
    """A tiny network of Real-ESRGAN's general architecture.

    With `offset`, it is nearest-neighbor upscaling plus that constant.
    """
    torch.manual_seed(seed)
    network = Compact(
        num_in_ch=channels, num_out_ch=channels, num_feat=4, num_conv=1, upscale=scale
    )
    if offset is not None:
        torch.nn.init.zeros_(network.body[-1].weight)
        torch.nn.init.constant_(network.body[-1].bias, offset)
    Path(name).parent.mkdir(exist_ok=True)
    torch.save({"params": network.state_dict()}, name)
    return Path(name)
