"""Trains one model in several processes that all run this script.

export OPMESH_TOKEN=$(openssl rand -hex 32)
torchrun --nproc-per-node 2 examples/torchrun_train.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import opmesh as om

EPOCHS = 5


def prepare() -> tuple[nn.Module, torch.optim.Optimizer, DataLoader[tuple[Tensor, ...]]]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    x = torch.linspace(-2, 2, 500).unsqueeze(1)
    # Every process reads the same global batches, shuffled as the chief shuffles them.
    order = torch.Generator().manual_seed(0)
    loader = DataLoader(TensorDataset(x, x.tanh()), batch_size=64, shuffle=True, generator=order)
    return model, torch.optim.SGD(model.parameters(), lr=0.05), loader


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: list[Tensor]) -> Tensor:
    x, y = batch
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


def train_alone() -> nn.Module:
    model, optimizer, loader = prepare()
    for _ in range(EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
    return model


def main() -> None:
    resolver = om.ClusterResolver.from_env()
    strategy = om.MultiWorkerMirroredStrategy(resolver)
    speaks = resolver.is_chief or not resolver.num_workers
    *objects, loader = prepare()
    model, optimizer = strategy.replicate(*objects)
    for epoch in range(EPOCHS):
        losses = [strategy.run(step, model, optimizer, b) for b in strategy.distribute(loader)]
        loss = strategy.reduce(losses[0], "mean")  # Every process reduces, though one prints.
        if speaks:
            print(f"Epoch {epoch} began with loss {loss:.5f} on {strategy.num_replicas} replicas.")
    if speaks:
        torch.testing.assert_close(om.fetch(model).state_dict(), train_alone().state_dict())
        print("The weights match a single-process run.")


if __name__ == "__main__":
    main()
