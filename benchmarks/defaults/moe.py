"""`fit_bound` with its defaults, on sparse layers trained on two real data sets, beside a fit that ignores K.

One layer of 8 experts classifies scikit-learn's digits and breast cancer data, by SGD at the rate 4 / √T,
with four seeds. The figures are errors on a held-out K.
"""

import itertools

import pandas as pd
import torch
from sklearn import datasets

from hwbed.methods import moe
from hwbed.methods.moe.layer import SparseMoe

EXPERTS, HIDDEN = 8, 16


def trained(x: torch.Tensor, y: torch.Tensor, k: int, steps: int, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    embedding = torch.randn(x.shape[1], HIDDEN) / x.shape[1] ** 0.5
    layer, classes = SparseMoe(HIDDEN, HIDDEN, EXPERTS, k), int(y.max()) + 1
    optimizer, squares = torch.optim.SGD(layer.parameters(), lr=4 / steps**0.5), []

    def loss_on(rows: torch.Tensor | slice) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(layer(x[rows] @ embedding).output[:, :classes], y[rows])

    for step in range(steps):
        if step % (steps // 10) == 0:
            gradients = torch.autograd.grad(loss_on(slice(None)), list(layer.parameters()))
            squares.append(float(sum(each.square().sum() for each in gradients)))
        optimizer.zero_grad()
        loss_on(torch.randint(len(x), (32,))).backward()
        optimizer.step()
    return {"gradient": sum(squares) / len(squares), "loss": loss_on(slice(None)).item()}


if __name__ == "__main__":
    rows = {}
    for name in ("digits", "breast_cancer"):
        x, y = map(torch.tensor, getattr(datasets, f"load_{name}")(return_X_y=True))
        x = ((x - x.mean(0)) / x.std(0).clamp(min=1e-9)).float()
        runs = pd.DataFrame(
            {"k": k, "steps": steps, "seed": seed} | trained(x, y, k, steps, seed)
            for k, steps, seed in itertools.product((1, 2, 4, 8), (50, 150, 450), range(4))
        )
        for quantity in (None, "gradient"):
            fit = moe.fit_bound(runs, EXPERTS, quantity)
            errors = {"bound": f"{fit.held_out_error:.0%}", "ignoring K": f"{fit.blind_error:.0%}"}
            rows[name, quantity or "default"] = errors | {"fitted to": fit.quantity, "failure": fit.failure}
    print(pd.DataFrame(rows).T.to_string())
