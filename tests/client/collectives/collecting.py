"""Ways to issue collectives, which several test files share."""

import pytest
import torch

import opmesh as om

ONES = torch.ones(4)


def issue(device, value, size, group=1, instance=1, timeout=60, kind="all_reduce", **options):
    with om.device(device):
        return getattr(om.collective, kind)(
            value, size, group, instance, timeout=timeout, **options
        )


def issue_all(devices, values, **options):
    pairs = zip(devices, values, strict=True)
    return [issue(device, value, len(devices), **options) for device, value in pairs]


def works(devices, **options):
    results = issue_all(devices, [ONES] * len(devices), **options)
    return all(result.tolist() == [len(devices)] * 4 for result in results)


def failure_of(tensor, error_class):
    with pytest.raises(error_class) as caught:
        om.fetch(tensor)
    return caught.value
