from vllm.platforms.cuda import CudaPlatform


class StandIn(CudaPlatform):
    dist_backend = "gloo"

    @classmethod
    def device_id_to_physical_device_id(cls, device_id):
        return 0

    @classmethod
    def check_and_update_config(cls, config):
        super().check_and_update_config(config)
        config.parallel_config.disable_nccl_for_dp_synchronization = True
        config.parallel_config.disable_custom_all_reduce = True

    @classmethod
    def register_triton_kernel_overrides(cls):
        """This is the hook that each worker calls before it picks its GPU."""
        from vllm.config import ParallelConfig
        from vllm.v1.sample.ops import topk_topp_triton

        super().register_triton_kernel_overrides()
        ParallelConfig.get_local_gpu_index = lambda *arguments: 0
        # The tests are greedy, and this kernel can take minutes to compile.
        topk_topp_triton._supported_device = lambda: False
