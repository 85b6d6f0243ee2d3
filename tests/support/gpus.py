"""What NVML says of a real GPU."""

import pynvml


def gpu_processes():
    pynvml.nvmlInit()
    return {
        process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    }
