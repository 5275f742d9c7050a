"""The kernels of DeepSeek-V4. Their calls for Ascend follow the source of vllm-ascend 0.23."""
