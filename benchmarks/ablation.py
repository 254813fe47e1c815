"""Trains the four combinations of dense connections at ×2, then prints and plots the results.

python benchmarks/ablation.py --data DIRECTORY --val DIRECTORY --test Set5 Set14 Urban100

Other flags go to `dbdn train`. Repeating the command resumes it.
"""

import argparse
import csv
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from dbdn_cli.models.dbdn.weights import open_weights

DBDN_COMMAND = [sys.executable, "-m", "dbdn_cli"]
SEEDS = (1, 2)
# inter_block_dense, intra_block_dense, and the growth that matches the number of parameters.
COMBINATIONS = {
    "both": (True, True, 16),
    "within-blocks": (False, True, 16),
    "between-blocks": (True, False, 23),
    "neither": (False, False, 24),
}


def write_recipe(path, inter_block_dense, intra_block_dense, growth):
    path.write_text(
        'format = 2\nbase = "quick"\n\n[network]\nfeatures = 16\nblocks = 6\nlayers = 3\n'
        f"growth = {growth}\n"
        f"inter_block_dense = {json.dumps(inter_block_dense)}\n"
        f"intra_block_dense = {json.dumps(intra_block_dense)}\n"
    )


def train_networks(directory, train_flags, job_count):
    def train_network(run):
        name, seed = run
        flags = [f"--recipe={directory / name}.toml", f"--out={directory / name}-{seed}"]
        command = [*DBDN_COMMAND, "train", *flags, f"--seed={seed}", *train_flags]
        subprocess.run(command, check=True, stdout=sys.stderr)

    for name, settings in COMBINATIONS.items():
        write_recipe(directory / f"{name}.toml", *settings)
    with ThreadPoolExecutor(job_count) as executor:
        list(executor.map(train_network, [(name, s) for s in SEEDS for name in COMBINATIONS]))


def measure_psnr(run_directory, test_set):
    flag = "--data" if Path(test_set).is_dir() else "--dataset"
    command = [*DBDN_COMMAND, "benchmark", "-m", run_directory, flag, test_set, "--json"]
    return json.loads(subprocess.check_output(command))["results"][0]["psnr"]


def print_table(directory, test_sets):
    print(f"| Dense connections | Parameters | {' | '.join(Path(s).name for s in test_sets)} |")
    print(f"| --- | ---: |{' ---: |' * len(test_sets)}")
    for name in COMBINATIONS:
        runs = [directory / f"{name}-{seed}" for seed in SEEDS]
        cells = [f"{open_weights(runs[0] / 'model.safetensors').parameter_count:,}"]
        for test_set in test_sets:
            scores = [measure_psnr(run, test_set) for run in runs]
            cells.append(f"{fmean(scores):.3f} ± {(max(scores) - min(scores)) / 2:.3f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def plot_curves(directory):
    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Validation luma PSNR (dB)")
    final_scores = []
    for index, name in enumerate(COMBINATIONS):
        for seed, style in zip(SEEDS, ("-", "--"), strict=True):
            with (directory / f"{name}-{seed}" / "log.csv").open() as file:
                rows = list(csv.DictReader(file))
            steps, scores = ([float(row[key]) for row in rows] for key in ("step", "psnr"))
            axes.plot(steps, scores, style, color=f"C{index}", lw=1, label=f"{name}, seed {seed}")
            final_scores.append(scores[-1])
    axes.set_ylim(min(final_scores) - 0.6, max(final_scores) + 0.05)
    axes.legend(loc="lower right", fontsize="small")
    figure.savefig(directory / "ablation.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--test", nargs="+", default=[], help="names or directories of test sets")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent training runs")
    options, train_flags = parser.parse_known_args()
    options.out.mkdir(parents=True, exist_ok=True)
    train_networks(options.out, train_flags, options.jobs)
    plot_curves(options.out)
    print_table(options.out, options.test)


if __name__ == "__main__":
    main()
