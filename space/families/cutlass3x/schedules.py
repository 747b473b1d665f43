"""CUTLASS's names for schedules (gemm/dispatch_policy.hpp, epilogue/dispatch_policy.hpp)."""

_SCHEDULES = {
    "auto": "KernelScheduleAuto",
    "tma": "KernelTmaWarpSpecialized KernelTmaWarpSpecializedFP8FastAccum",
    "cpasync": " ".join(
        f"KernelCpAsyncWarpSpecialized{x}" for x in ("", "Pingpong", "Cooperative")
    ),
    **{
        kind.lower(): " ".join(
            f"Kernel{array}TmaWarpSpecialized{kind}{suffix}"
            for array in ("", "PtrArray")
            for suffix in (("Sm100",) if "Sm" in kind else ("", "FP8FastAccum"))
        )
        for kind in ("Pingpong", "Cooperative", "1Sm", "2Sm")
    },
}
_EPILOGUES = {
    "auto": "EpilogueScheduleAuto",
    "tma": "TmaWarpSpecialized TmaWarpSpecializedCooperative TmaWarpSpecialized1Sm "
    "TmaWarpSpecialized2Sm PtrArrayTmaWarpSpecializedPingpong PtrArrayTmaWarpSpecialized1Sm "
    "PtrArrayTmaWarpSpecializedCooperative PtrArrayTmaWarpSpecialized2Sm",
    "nosmem": "EpilogueTransposed "
    + " ".join(
        f"{a}NoSmemWarpSpecialized{b}" for a in ("", "PtrArray") for b in ("", "1Sm", "2Sm")
    ),
}


def _by_name(table: dict[str, str]) -> dict[str, tuple[str, str]]:
    return {name.lower(): (ours, name) for ours, names in table.items() for name in names.split()}


# From a name in lower case to our word for it, and its proper spelling.
SCHEDULE_NAMES = _by_name(_SCHEDULES)
EPILOGUE_NAMES = _by_name(_EPILOGUES)
SCHEDULERS = {"void": "default", "PersistentScheduler": "default", "StreamKScheduler": "stream_k"}


def epilogue_kind(written: str, arch: str) -> str:
    """Return our word for an epilogue schedule. On sm90, CUTLASS's automatic one avoids TMA."""
    if written == "EpilogueScheduleAuto":
        return "nosmem" if arch == "sm90" else "tma"
    return EPILOGUE_NAMES.get(written.lower(), (written,))[0]
