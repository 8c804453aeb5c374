"""An out-of-tree platform that calls itself an H100, so that vLLM picks an H100's defaults."""

from vllm.platforms.interface import Platform, PlatformEnum


class StandInPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "H100 stand-in"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def import_kernels(cls):
        """There are none."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        """There is no attention backend to ask."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "tools.standin.worker.Worker"
