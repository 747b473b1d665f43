// ---- Reading a stage's block scales ------------------------------------------------------------

// Volatile, so that the compiler keeps them after the wgmmas, whose time hides their latency.
DEVICE float load_scale(u32 address) {
  float scale;
  asm volatile("ld.volatile.shared.f32 %0, [%1];" : "=f"(scale) : "r"(address) : "memory");
  return scale;
}

DEVICE float2 load_scale_pair(u32 address) {
  float2 pair;
  asm volatile("ld.volatile.shared.v2.f32 { %0, %1 }, [%2];" : "=f"(pair.x), "=f"(pair.y)
               : "r"(address) : "memory");
  return pair;
}
