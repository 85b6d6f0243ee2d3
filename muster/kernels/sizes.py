"""Arithmetic for launches. Triton's own, which kernels may call too, takes the host twenty times as long."""


def cdiv(count: int, unit: int) -> int:
    return -(-count // unit)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
