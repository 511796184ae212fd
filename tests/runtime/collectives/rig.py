"""Several engines in one process: real sockets and a real coordinator, with fake links."""

import functools
import queue
import socket
import threading
import time
import types
from concurrent.futures import Future

from prometheus_client import CollectorRegistry

from opmesh_coordinator.groups import GroupsServicer
from opmesh_protos.v1 import common_pb2, worker_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base.ids import random_id
from opmesh_runtime.base.promise import Promise, current_token
from opmesh_runtime.collectives.backends.factory import make_backend
from opmesh_runtime.collectives.control.process import EraTracker
from opmesh_runtime.collectives.control.service import CollectiveMetrics, Collectives
from opmesh_runtime.membership.view import ClusterView, TaskInfo
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.server import Server
from opmesh_runtime.transport.peer_sockets import PeerSockets
from tests.runtime.collectives.stand_ins import StandInGpu

PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Directory:
    def __init__(self, address, credentials):
        self.address, self.credentials = address, credentials
        self.tasks, self.lost, self.subscribers = {}, set(), []
        self.view = ClusterView()

    def subscribe(self, on_lost):
        self.subscribers.append(on_lost)
        return lambda: self.subscribers.remove(on_lost)

    def has_lost(self, endpoint):
        return self.is_lost(endpoint.incarnation)

    def is_lost(self, incarnation):
        return incarnation in self.lost

    def follow(self, tasks):
        pass

    meet = follow

    def knows(self, task):
        return True

    def refresh(self):
        return True


class SocketPairs(PeerSockets):
    """It dials without a supervisor."""

    def __init__(self, rig):
        super().__init__(None, rig.directory)
        self._rig = rig

    def dial(self, peer, uses, closed):
        def hand_over(connection, use):
            try:
                self._rig.engines[peer.incarnation].sockets.hand_over(connection, use)
            except OSError:
                connection.close()

        for use in uses:
            ours, theirs = socket.socketpair()
            threading.Thread(target=hand_over, args=(theirs, use), daemon=True).start()
            yield ours


class Engine:
    """A process, with one context. Its reader takes items and replies while `awake` is set."""

    def __init__(self, rig, task, address):
        self.rig, self.task = rig, task
        self.id, self.namespace = 1, "test"
        self.eras, self.recorder = EraTracker(), None
        self.endpoint = common_pb2.Endpoint(task=task, address=address, incarnation=random_id())
        self.registry = CollectorRegistry()
        self.gpus = {}
        metrics = CollectiveMetrics(self.registry)
        self.sockets = SocketPairs(rig)
        factory = functools.partial(make_backend, self.sockets)
        self.collectives = Collectives(
            self, self.endpoint, rig.directory, factory, metrics, lambda: self.gpus
        )
        self.awake = threading.Event()
        self.awake.set()
        self.inbox = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def link_to(self, endpoint):
        return Link(self, self.rig.engines[endpoint.incarnation])

    def send_back(self, endpoint, item):
        """No link here has been dialled by its other end."""

    def device(self, index=0):
        return Device(self, f"{self.task}/device:CPU:{index}")

    def gpu(self, uuid):
        """Adds a logical device. It needs the stand-in for NCCL."""
        name = f"{self.task}/device:GPU:{len(self.gpus)}"
        self.gpus[name] = StandInGpu(name, uuid)
        return Device(self, name)

    @property
    def state(self):
        return self.collectives._namespace

    def await_announcements(self, count):
        until(lambda: len(self.state.leader._responses) == count)

    def close(self):
        self.collectives.close()
        self.awake.set()
        self.inbox.put(None)
        self._reader.join()

    def _read(self):
        while (work := self.inbox.get()) is not None:
            self.awake.wait()
            work()


class Link:
    error = down_since = None
    outbox = types.SimpleNamespace(write_now=lambda: None)

    def __init__(self, source, target):
        self.source, self.target = source, target

    def send(self, item, flush=False):
        self.request(item)

    def request(self, item, flush=True):
        reply = Promise()

        def answer(response):
            if response.error is not None:
                reply.fail(response.error)
            else:
                message = worker_pb2.Reply(collective=response.value)
                reply.resolve(types.SimpleNamespace(message=message))

        def deliver():
            response = self.target.collectives.handle(item.collective_control)
            response.on_done(lambda _: self.source.inbox.put(lambda: answer(response)))

        self.target.inbox.put(deliver)
        return reply


class Device:
    def __init__(self, engine, name):
        self.engine, self.name = engine, name

    def run(self, value, size, group=1, instance=1, timeout=PATIENCE, **fields):
        spec = CollectiveSpec(group_size=size, group_key=group, instance_key=instance, **fields)
        spec.timeout.FromNanoseconds(round(timeout * 1e9))
        return self.engine.collectives.run(self.name, spec, value)

    def start(self, *args, token=None, **fields):
        future = Future()

        def work():
            current_token.set(token)
            try:
                future.set_result(self.run(*args, **fields))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future


def start_all(devices, values, **fields):
    pairs = zip(devices, values, strict=True)
    return [device.start(value, len(devices), **fields) for device, value in pairs]


def reduce(devices, values, **fields):
    return [future.result() for future in start_all(devices, values, **fields)]


class Rig:
    def __init__(self, cluster=True):
        self.engines = {}
        self.directory = self._server = None
        if cluster:
            self.directory = Directory("127.0.0.1:0", Credentials("0123456789abcdef" * 2))
            self.start_coordinator()

    def start_coordinator(self):
        self.registry = CollectorRegistry()
        self.groups = GroupsServicer(self.registry)
        address = Address.parse(self.directory.address, any_port=True)
        credentials = self.directory.credentials
        self._server = Server(address, credentials, self.registry, role="coordinator")
        self.groups.add_to_server(self._server.grpc)
        self._server.start([])
        self.directory.address = str(self._server.address)

    def client(self):
        return self._add("/job:localhost/replica:0/task:0", "")

    def worker(self, index):
        engine = self._add(f"/job:worker/replica:0/task:{index}", "127.0.0.1:1")
        self.directory.tasks[engine.task] = TaskInfo(
            engine.task, engine.endpoint.address, engine.endpoint.incarnation, (), alive=True
        )
        return engine

    def declare_lost(self, engine):
        info = self.directory.tasks.pop(engine.task)
        self.directory.lost.add(info.incarnation)
        self.groups.task_lost(info.name, info.incarnation)
        for on_lost in list(self.directory.subscribers):
            on_lost(info, "it stopped answering")

    def await_joins(self, count):
        name = "opmesh_coordinator_group_joins_waiting"
        if self.directory is None:
            [engine] = self.engines.values()
            until(lambda: engine.collectives._process.rendezvous.counts()[1] == count)
        else:
            until(lambda: self.registry.get_sample_value(name) == count)

    def stop_coordinator(self):
        if self._server is not None:
            self.groups.close()
            self._server.close()
            self._server = None

    def close(self):
        for engine in self.engines.values():
            engine.close()
        self.stop_coordinator()

    def _add(self, task, address):
        engine = Engine(self, task, address)
        self.engines[engine.endpoint.incarnation] = engine
        return engine
