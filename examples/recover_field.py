"""Recover the diffusivity k of a convection-diffusion problem, by gradient descent in PyTorch.

A dye is released at four places in turn, and a flow v carries it across the unit square:
-div(k grad u) + v . grad u = f, with u = 0 outside. The noisy concentrations u are known, and k is
not. Each step assembles the matrix from k, solves for the four sources, and differentiates that.
"""

import argparse
import logging
from functools import partial
from importlib.util import find_spec

import numpy as np
import scipy.sparse as sp
import torch

import trisolve

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu", help="or cuda")
parser.add_argument("--side", type=int, default=64, help="cells along each axis")
parser.add_argument("--steps", type=int, default=150, help="of gradient descent")
parser.add_argument("--plot", default="recover_field.png")
args = parser.parse_args()
logging.basicConfig(format="  (%(message)s)")
logging.getLogger("trisolve").setLevel(logging.INFO)  # The first run compiles, and says so.
tensor = partial(torch.tensor, device=args.device)

FLOW, NOISE, SMOOTHING = (8.0, 4.0), 0.01, 1e-4

side, n = args.side, args.side**2
y, x = (np.indices((side, side)).reshape(2, n) + 0.5) / side


def bump(at_x, at_y, width):
    return np.exp(-((x - at_x) ** 2 + (y - at_y) ** 2) / (2 * width**2))


# Finite volumes. Each face joins a cell to the next one downstream, in x or in y.
cells = np.arange(n).reshape(side, side)
up = tensor(np.r_[cells[:, :-1].ravel(), cells[:-1].ravel()])
down = tensor(np.r_[cells[:, 1:].ravel(), cells[1:].ravel()])
inflow = tensor(np.repeat(FLOW, n - side) / side)
walls = 4 - torch.bincount(torch.cat([up, down]))  # The faces that a cell has on the boundary.
own = torch.arange(n, device=args.device)
rows, columns = torch.cat([up, down, up, down, own]), torch.cat([up, down, down, up, own])


def matrix(log_k):
    """Entries at the same position add up."""
    k = ((log_k[up] + log_k[down]) / 2).exp()
    diagonal = sum(FLOW) / side + 2 * walls * log_k.exp()
    return torch.cat([k, k, -k, -k - inflow, diagonal]), (rows, columns)


truth = tensor(1.5 * bump(0.35, 0.6, 0.12) - 1.2 * bump(0.7, 0.35, 0.1))
sources = tensor(np.column_stack([bump(i, j, 0.1) for i in (0.2, 0.7) for j in (0.2, 0.7)]))
observed = trisolve.torch.linsolve(matrix(truth), sources)
observed *= 1 + NOISE * tensor(np.random.default_rng(0).standard_normal((n, 4)))

# It keeps its preconditioner from step to step. Any matrix of this shape will do to begin with.
solver = trisolve.LinearSolver(sp.eye_array(n), device=args.device)
log_k = torch.zeros_like(truth, requires_grad=True)
optimiser, history = torch.optim.Adam([log_k], lr=0.05), []
for step in range(1, args.steps + 1):
    optimiser.zero_grad()
    u = trisolve.torch.linsolve(matrix(log_k), sources, solver)
    misfit = (u / observed - 1).square().mean()
    (misfit + SMOOTHING * (log_k[up] - log_k[down]).square().sum()).backward()
    history.append((misfit.item() ** 0.5, ((log_k - truth).norm() / truth.norm()).item()))
    optimiser.step()
    if step == 1 or step % 15 == 0:
        print(
            "step {:3}: misfit {:.1%}, field off by {:.0%}".format(step, *history[-1]), flush=True
        )

if not find_spec("matplotlib"):
    print("Skipped the plot, which needs Matplotlib: install trisolve with the extra [plot].")
else:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10.5, 3.3), layout="constrained")
    *maps, descent = figure.subplots(1, 3)
    style = {"cmap": "RdBu_r", "vmin": -1.5, "vmax": 1.5, "origin": "lower", "extent": (0, 1, 0, 1)}
    for axes, name, field in zip(maps, ("true", "recovered"), (truth, log_k), strict=True):
        image = axes.imshow(field.detach().cpu().reshape(side, side), **style)
        axes.set(title=f"{name} log k", xlabel="x", ylabel="y")
    figure.colorbar(image, ax=maps)
    descent.semilogy(history, label=["misfit of u", "error of log k"])
    descent.axhline(NOISE, color="black", linestyle=":", label="noise in u")
    descent.set(xlabel="step of gradient descent", ylabel="relative size")
    descent.legend()
    figure.savefig(args.plot)
    print(f"wrote {args.plot}")
