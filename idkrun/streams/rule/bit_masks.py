"""Sets of model indices or label codes, stored as the bits of one integer. LLVM inlines these kernels."""

from idkrun.jit import compile_kernel


@compile_kernel(_nrt=False)
def has_bit(mask: int, index: int) -> bool:
    """Return whether bit `index` of `mask` is set."""
    return (mask >> index) & 1 != 0


@compile_kernel(_nrt=False)
def set_bit(mask: int, index: int) -> int:
    """Return `mask` with bit `index` set."""
    return mask | (1 << index)


@compile_kernel(_nrt=False)
def clear_bit(mask: int, index: int) -> int:
    """Return `mask` with bit `index` cleared."""
    return mask & ~(1 << index)
