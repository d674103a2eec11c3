"""The distribution strategy of a run, detected from TF_CONFIG and the visible devices."""

import contextlib
import functools
from collections.abc import Iterator

import tensorflow as tf
from official.core import config_definitions

from ctx_tf.runtime.devices import Devices, check_gpu_is_usable
from ctx_tf.runtime.private_apis import create_mirrored_strategy
from ctx_tf.runtime.workers import is_chief, read_tf_config
from ctx_tf.utils.errors import UserError


class Cluster:
    """A strategy, and the synchronization of its workers between steps."""

    def __init__(self, strategy: tf.distribute.Strategy, worker_count: int = 1) -> None:
        self.strategy = strategy
        self.worker_count = worker_count
        self.is_chief = is_chief()
        first_device = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
        self.devices = Devices(strategy.num_replicas_in_sync, first_device.device_type)
        self._sum_over_replicas = tf.function(
            lambda value: strategy.reduce("sum", strategy.run(tf.identity, (value,)), None)
        )

    def __str__(self) -> str:
        count, device_type = self.devices
        workers = f" of {self.worker_count} workers" if self.worker_count > 1 else ""
        return f"{count} {device_type} device{'s' * (count > 1)}{workers}"

    def reduce_any(self, flag: bool) -> bool:
        """Returns whether any worker's flag is set. It is also a barrier."""
        if self.worker_count == 1:
            return flag
        return bool(self._sum_over_replicas(tf.constant(float(flag))) > 0)

    @contextlib.contextmanager
    def run_chief_first(self) -> Iterator[None]:
        """The other workers run the block after the chief has, and raise if it failed."""
        if self.is_chief:
            try:
                yield
            except Exception:
                self.reduce_any(True)
                raise
            self.reduce_any(False)
        elif self.reduce_any(False):
            raise UserError("The chief worker stopped with an error; see its output.")
        else:
            yield


def create_cluster(runtime: config_definitions.RuntimeConfig) -> Cluster:
    """Uses all workers of TF_CONFIG, or else all GPUs, or else all logical CPU devices."""
    check_gpu_is_usable()
    if read_tf_config():
        return _join_workers()
    if runtime.distribution_strategy == "multi_worker_mirrored":
        raise UserError("runtime.distribution_strategy=multi_worker_mirrored needs TF_CONFIG.")
    gpus = tf.config.list_logical_devices("GPU")
    if runtime.num_gpus > len(gpus):
        raise UserError(f"runtime.num_gpus is {runtime.num_gpus}, but there are {len(gpus)} GPUs.")
    devices = gpus[: runtime.num_gpus or None] or tf.config.list_logical_devices("CPU")
    if len(devices) == 1 or runtime.distribution_strategy != "mirrored":
        return Cluster(tf.distribute.OneDeviceStrategy(devices[0].name))
    return Cluster(get_mirrored_strategy(tuple(device.name for device in devices)))


@functools.cache
def get_mirrored_strategy(device_names: tuple[str, ...]) -> tf.distribute.Strategy:
    """Reduces with `CollectiveAllReduce`: NCCL on GPUs, a ring on logical devices."""
    return create_mirrored_strategy(device_names)


@functools.cache
def _join_workers() -> Cluster:
    """Cached, because a process can join a cluster only once."""
    worker_count = sum(map(len, read_tf_config()["cluster"].values()))
    return Cluster(tf.distribute.MultiWorkerMirroredStrategy(), worker_count)
