"""The parameters, members and defaults of CUTLASS 2.x's templates, as `tune check` reads them."""

_A, _B = "dtype_a layout_a", "dtype_b layout_b"
_C = "dtype_c layout_c dtype_acc op_class arch tile warp instruction epilogue"
_DEVICE = f"{_A} {_B} {_C} swizzle stages"
_KERNEL = f"{_A} transform align_a {_B} transform align_b {_C} swizzle stages"
_GATHER = "flag flag flag permute permute permute"
# Each template's parameters, in order.
PARAMETERS = {
    "Gemm": f"{_DEVICE} align_a align_b flag operator {_GATHER}",
    "GemmUniversal": f"{_DEVICE} align_a align_b operator transform transform {_GATHER}",
    "GemmBatched": f"{_DEVICE} align_a align_b operator",
    "GemmArray": f"{_DEVICE} align_a align_b operator",
    "GemmComplex": f"{_DEVICE} transform transform operator",
    "GemmSplitKParallel": f"{_A} {_B} {_C} sum reduction swizzle stages align_a align_b operator",
    "Trmm": f"{_A} side fill diag {_B} {_C} swizzle stages align_a align_b flag operator conj",
    "DefaultGemmGrouped": f"{_KERNEL} flag operator flag permute",
    "DefaultGemmUniversal": f"{_KERNEL} operator flag {_GATHER}",
    "DefaultGemm": f"{_A} align_a {_B} align_b {_C} swizzle stages flag operator flag {_GATHER}",
}
# Parameters that are no key, and a pattern for the arguments that the rules cover.
COVERED = {
    "flag": r"[01]|k[A-Z]\w+",
    "transform": "kNone|kConjugate",
    "conj": "kNone|kConjugate|[01]",
    "swizzle": r"Gemm\w*(Identity|Horizontal)ThreadblockSwizzle|ThreadblockSwizzleStreamK",
    "permute": "NoPermute",
    "sum": "Convert",
    "reduction": "ReduceAdd",
}
# The key behind each member of a kernel, and behind each alias of CUTLASS's examples.
KEYS = {
    **{f"Element{kind}{x}": f"dtype_{x.lower()}" for x in "ABC" for kind in ("", "Input")},
    **{f"Layout{kind}{x}": f"layout_{x.lower()}" for x in "ABC" for kind in ("", "Input")},
    **{"ElementOutput": "dtype_c", "LayoutOutput": "layout_c", "ElementAccumulator": "dtype_acc"},
    **{"kAlignmentA": "align_a", "kAlignmentB": "align_b", "Operator": "operator"},
    **{"kTransformA": "transform", "kTransformB": "transform"},
    **{"OperatorClass": "op_class", "MMAOp": "op_class", "ArchTag": "arch", "SmArch": "arch"},
    **{"ThreadblockShape": "tile", "WarpShape": "warp", "InstructionShape": "instruction"},
    **{"ShapeMMAThreadBlock": "tile", "ShapeMMAWarp": "warp", "ShapeMMAOp": "instruction"},
    **{"EpilogueOutputOp": "epilogue", "ThreadblockSwizzle": "swizzle"},
    **{"kStages": "stages", "NumStages": "stages"},
}
# The tile, warp and instruction of device/default_gemm_configuration.h. The first pattern that
# matches "op_class arch dtype_a" counts.
DEFAULT_SHAPES = {
    "simt .* s8": "128x128x32 32x64x32 1x1x4",
    "simt": "128x128x8 32x64x8 1x1x1",
    "wmma": "",
    "sm90 cf64": "64x64x16 32x32x16 16x8x4",
    "sm90 f64": "128x256x64 64x64x64 16x8x4",
    "cf64": "64x64x16 32x32x16 8x8x4",
    "f64": "128x128x16 32x64x16 8x8x4",
    "sm75 s8": "128x256x64 64x64x64 8x8x16",
    "sm70": "128x256x32 64x64x32 8x8x4",
    "sm75": "128x256x32 64x64x32 16x8x8",
    "s8|e4m3|e5m2": "128x256x64 64x64x64 16x8x32",
    "": "128x256x64 64x64x64 16x8x16",
}
