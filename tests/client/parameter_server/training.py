"""The tasks, objects and data that the tests of parameter servers share."""

import torch

import opmesh as om

WORKERS = [f"/job:worker/task:{index}" for index in range(3)]
PS0, PS1 = "/job:ps/task:0", "/job:ps/task:1"


def where():
    return om.device_of(torch.ones(1))


class Tally:
    def __init__(self):
        self.steps, self.seen = 0, []

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def id_batches(*sizes):
    generator = torch.Generator().manual_seed(2)
    return [
        (
            torch.randint(12, (n, 4), generator=generator),
            torch.randint(3, (n,), generator=generator),
        )
        for n in sizes
    ]
