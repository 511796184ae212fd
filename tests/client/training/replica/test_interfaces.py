"""A replica needs no more of its state, and of its gradients, than their interfaces give."""

import torch

import opmesh as om
from opmesh._serialization import pickling
from opmesh._tensor import scope
from opmesh._training.controller.controller import TrainingOptions
from opmesh._training.controller.device_selector import DeviceSelector
from opmesh._training.replica.replica_group import ALL_REDUCE
from opmesh._training.replica.rollback import RollbackPoint
from opmesh._training.strategies.strategy import Strategy
from tests.client.training.oracle import assert_same_model, batches, network, step, train_here
from tests.support import CPU1, CPU2, split_cpu


class OneByOne:
    """A `GradientSync` with no hooks and no buckets."""

    parameters, unsynchronized = (), ()

    def begin_run(self, state_index):
        self.parameters = [tensor for tensor in state_index.tensors if tensor.requires_grad]

    def end_run(self, failed):
        pass

    def backward(self, backward, this):
        backward()
        with this.collective_scope():
            for parameter in self.parameters:
                parameter.grad = this.group.run(ALL_REDUCE, parameter.grad * this.scale)


class FixedState:
    """A `ReplicaState` for replicas that are all there from the start."""

    def __init__(self, stream):
        self.objects, self.gradients, self._stream = {}, OneByOne(), stream

    def install(self, group, keys, parts):
        self.objects.update(zip(keys, pickling.put_together(parts, local=True), strict=True))

    def rollback_point(self, step, state_index, function, computed):
        return RollbackPoint(step, state_index, self._stream, None)

    def redistribute(self, group, resume, whole):
        assert len(resume.holders) == group.size


def test_another_implementation_trains_as_one_process_does(fresh):
    split_cpu(3)
    selector = DeviceSelector([scope.resolve(name) for name in (CPU1, CPU2)])
    strategy = Strategy(selector, TrainingOptions(exact=False, state=FixedState))
    model, data = network(), batches(5, 4, 7)
    objects = (model, torch.optim.SGD(model.parameters(), lr=0.1))
    handles = strategy.replicate(*objects)
    for batch in strategy.distribute(data):
        strategy.run(step, *handles, batch)
    (expected, _), _ = train_here(step, objects, data)
    assert_same_model(om.fetch(handles[0]), expected)
