"""`torch.distributed` over opmesh's collectives, and `om.spmd`."""
