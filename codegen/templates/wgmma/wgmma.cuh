// ---- wgmma -------------------------------------------------------------------------------------

DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler takes a wgmma's sums to be ready at once; this keeps their uses after the wait.
DEVICE void settle(Block &sums) {
#pragma unroll
  for (float &sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// d (+)= p q' for 64 rows of P, Width rows of Q, and 32 bytes of k.
{% set from_registers = config.dtype == "f32" %}
{% set p_parameter = "const u32 (&p)[4]" if from_registers else "u64 p" %}
constexpr int kMmaK = 32 / kSize;

template <int Width>
DEVICE void mma(Block &d, {{ p_parameter }}, u64 q, bool accumulate);
{% for width in config.widths %}
{% set sums = range(width // 2) %}
{% set at = sums | length %}

template <>
DEVICE void mma<{{ width }}>(Block &d, {{ p_parameter }}, u64 q, bool accumulate) {
  asm volatile(
      "{ .reg .pred accumulate; setp.ne.b32 accumulate, %{{ at }}, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n{{ width }}{{ config.instruction_suffix }} {"
{% for line in sums | batch(14) %}
      "%{{ line | join(", %") }}{{ "" if loop.last else ", " }}"
{% endfor %}
{% if from_registers %}
      "}, { %{{ range(at + 2, at + 6) | join(", %") }} }, %{{ at + 1 }}, accumulate, 1, 1; }"
{% else %}
      "}, %{{ at + 2 }}, %{{ at + 1 }}, accumulate, 1, 1{{ config.transpose_operands }}; }"
{% endif %}
{% for line in sums | batch(6) %}
      {{ ":" if loop.first else " " }} "+f"(d[{{ line | join(']), "+f"(d[') }}]){{ "" if loop.last else "," }}
{% endfor %}
      : "r"(u32(accumulate)), "l"(q), {{ '"r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3])' if from_registers else '"l"(p)' }});
}
{% endfor %}

// Waits for the instructions that make a block's partial sum, and adds it to the total.
template <int Width>
DEVICE void promote(Sums &sums, int block, Block &partial, const Ring &ring) {
  mma_commit();
  mma_wait<0>();
  settle(partial);
  if (block + 1 == kBlocks) ring.release();
#pragma unroll
  for (int i = 0; i < Width / 2; ++i) sums[block][i] += partial[i];
}
