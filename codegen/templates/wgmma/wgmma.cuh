// ---- wgmma -------------------------------------------------------------------------------------

DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler takes a wgmma's sums to be ready at once; this keeps their uses after the wait.
template <int Width = kTileN>
DEVICE void fence_registers(BlockSums &sums) {
#pragma unroll
  for (int i = 0; i < Width / 2; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// d (+)= a b' for 64 rows of mma_a, Width rows of mma_b, and 32 bytes of k.
{% set from_registers = config.dtype == "f32" or config.packed %}
{% set a_parameter = "const u32 (&a)[4]" if from_registers else "u64 a" %}
constexpr int kMmaK = 32 / kSize;

template <int Width>
DEVICE void mma(BlockSums &d, {{ a_parameter }}, u64 b, bool accumulate);
{% for tile_width in config.widths %}
{% set width = tile_width // config.halves %}
{% set sums = range(width // 2) %}
{% set at = sums | length %}

template <>
DEVICE void mma<{{ width }}>(BlockSums &d, {{ a_parameter }}, u64 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred accumulate; setp.ne.b32 accumulate, %{{ at }}, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n{{ width }}{{ config.instruction_suffix }} {"
{% for line in sums | batch(14) %}
      "%{{ line | join(", %") }}{{ "" if loop.last else ", " }}"
{% endfor %}
{% if from_registers %}
      "}, { %{{ range(at + 2, at + 6) | join(", %") }} }, %{{ at + 1 }}, accumulate, 1, 1{{ config.transpose_operands }}; }"
{% else %}
      "}, %{{ at + 2 }}, %{{ at + 1 }}, accumulate, 1, 1{{ config.transpose_operands }}; }"
{% endif %}
{% for line in sums | batch(6) %}
      {{ ":" if loop.first else " " }} "+f"(d[{{ line | join(']), "+f"(d[') }}]){{ "" if loop.last else "," }}
{% endfor %}
      : "r"(u32(accumulate)), "l"(b), {{ '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])' if from_registers else '"l"(a)' }});
}
{% endfor %}

// Waits for the instructions that make a block's partial sum, and adds it to the total.
template <int Width>
DEVICE void promote(Accumulators &sums, int block, BlockSums &partial, const PipelineState &pipeline) {
  mma_commit();
  mma_wait<0>();
  fence_registers<Width>(partial);
  if (block + 1 == kBlocks) pipeline.release();
#pragma unroll
  for (int i = 0; i < Width / 2; ++i) sums[block][i] += partial[i];
}
