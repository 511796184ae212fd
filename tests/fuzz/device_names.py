"""A name is refused with a ValueError, or means the same as its canonical form."""

from opmesh_runtime.base import device_spec
from opmesh_runtime.base.device_spec import DeviceSpec, matches
from opmesh_runtime.base.limits import MAX_DEVICES
from opmesh_runtime.rpc.address import Address
from tests.fuzz import mutation

SEEDS = [
    b"/job:worker/replica:0/task:10/device:CPU:0",
    b"task:1/cuda:0",
    b"/job:*/device:*:3",
    b"cpu:2, gpu,xla:4",
    b"grpc://Host.example:7470/",
    b"[fe80::1%eth0]:7470",
]
mutate = mutation.of_text(
    [*"/:*,[]%. 09\n\0\u0661\u017f\udcff", "job:", "task:", "replica:", "device:", "tpu", "grpc://"]
)


def check(data):
    text = data.decode(errors="surrogateescape")
    if (spec := _read(DeviceSpec.from_string, text)) is not None:
        assert DeviceSpec.from_string(str(spec)) == spec
        assert matches(spec, spec) and DeviceSpec().merge(spec) == spec
        host = device_spec.host_of(text)
        assert device_spec.host_of(host) == host
        if spec.job is not None:
            assert host.startswith(device_spec.task_name(text) + "/")
    for kind, count in _read(device_spec.parse_devices, text) or ():
        assert kind in ("CPU", "GPU", "XLA") and 1 <= (count or 1) <= MAX_DEVICES
    if (address := _read(Address.parse, text)) is not None:
        assert Address.parse(str(address).encode().decode()) == address


def _read(parse, text):
    try:
        return parse(text)
    except ValueError as error:
        assert type(error) is ValueError and len(str(error)) < 32_000
        return None
