"""The math operator and the epilogue functor of an instantiation that a user wrote."""

from tiletune.space.elements import FP8
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig as Config
from tiletune.space.families.cutlass2x.config import WrittenConfig
from tiletune.space.rules import rule
from tiletune.space.target import Target


def _has_defaults(config: Config) -> bool:
    if config.op_class != "tensorop" or config.arch_tag in ("sm70", "sm75", "sm80"):
        return True
    served = {"sm89": FP8, "sm90": ("f64", "cf64")}
    return config.dtype_a in served.get(config.arch_tag, ())


@rule
def operator_is_defined(config: WrittenConfig, target: Target) -> str | None:
    """Omitted arguments come from gemm/device/default_gemm_configuration.h.

    After Sm80, it has tensor-core entries only for fp8 under Sm89 and for doubles under Sm90.
    """
    written = config.written_operator
    if written == "default" and not _has_defaults(config):
        return (
            f"DefaultGemmConfiguration has no entry for {config.dtype_a} under {config.arch_tag}, "
            f"so the default math operator is undefined; write every argument up to "
            f"cutlass::arch::{config.operator}"
        )
    allowed = ["auto", config.operator]
    # The default is OpMultiplyAdd, with entries of their own for s8 and for tensor-core cf64.
    if not config.is_complex or (config.dtype_a, config.core) == ("cf64", "mma"):
        allowed.append("default")
    if (config.dtype_a, config.core) == ("cf64", "mma"):
        allowed.append("OpMultiplyAddGaussianComplex")
    if written not in allowed:
        return (
            f"{config.dtype_a} {config.op_class} has no kernel for the operator {written}; "
            f"use cutlass::arch::{config.operator}"
        )
    return None


@rule
def epilogue_has_the_kernels_types(config: WrittenConfig, target: Target) -> str | None:
    """The functor receives the main loop's sums, and decides the type of D.

    See epilogue/threadblock/epilogue.h and epilogue/thread/linear_combination.h.
    """
    if config.epilogue_acc not in ("auto", config.dtype_acc):
        return (
            f"the kernel sums in {config.dtype_acc}, and its epilogue takes sums in "
            f"{config.epilogue_acc}; that is LinearCombination's third argument, which defaults "
            f"to its first"
        )
    if config.epilogue_c not in ("auto", config.dtype_c):
        return f"the kernel's output is {config.dtype_c}, and its epilogue's {config.epilogue_c}"
    return None
